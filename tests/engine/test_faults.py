"""What callers see when the engine fails or closes with their requests in flight."""

import asyncio
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from oneread import Engine, RequestError
from oneread.engine.batching.prefix_cache import PrefixCache
from oneread.engine.model.linear import Linear
from oneread.engine.runner.decode_runner import DecodeRunner
from support import startlux
from support.media import photo
from support.requests import TICKET
from support.serving import TIMEOUT, held_device, served, until

WIDE = {"type": "choice", "instructions": "Which?", "criteria": {f"k{number}": None for number in range(40)}}
TWO_ROUNDS = {"state": "A fan.", "questions": {"q": WIDE}, "images": [photo(64, 64)], "think_mode": "never"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return startlux.write(tmp_path_factory.mktemp("startlux") / "autothink", "autothink")


@pytest.fixture(scope="module")
def thinker(folder):
    with Engine(folder, platform="cpu") as engine:
        yield engine


def test_closing_answers_a_call_that_has_rounds_to_go(folder, thinker):
    engine = Engine(folder, platform="cpu")
    with ThreadPoolExecutor(2) as pool:
        with held_device() as prefills:
            call = pool.submit(engine.system_one, **TWO_ROUNDS)
            until(lambda: prefills)
            closing = pool.submit(engine.close)
            assert wait([closing], timeout=0.05).not_done
        assert call.result(TIMEOUT) == thinker.system_one(**TWO_ROUNDS)
    with pytest.raises(RuntimeError, match="closed"):
        engine.system_one(**TWO_ROUNDS)


@pytest.mark.parametrize("platform", ["cpu", pytest.param("auto", marks=pytest.mark.gpu)])
def test_closing_frees_the_weights_at_once(folder, platform, monkeypatch, request):
    """The engine is still referred to, and no garbage is collected."""
    layers = weakref.WeakSet()
    make = Linear.__init__
    monkeypatch.setattr(
        Linear, "__init__", lambda layer, *given, **named: layers.add(layer) or make(layer, *given, **named)
    )
    request.addfinalizer(gc.enable)
    gc.disable()
    with Engine(folder, platform=platform, max_num_batched_tokens=128, max_thoughts=2, state_cache_gib=0.03) as engine:
        engine.system_one(**TICKET, images=[photo(64, 64)], think_mode="always", think_budget=4)
        assert layers
    assert not layers


def test_closing_from_the_event_loop_answers_its_own_calls(folder, thinker):
    async def ask_and_close():
        with Engine(folder, platform="cpu") as engine:
            call = asyncio.ensure_future(engine.system_one_async(**TWO_ROUNDS))
            await asyncio.sleep(0)
        return await call

    assert asyncio.run(ask_and_close()) == thinker.system_one(**TWO_ROUNDS)


def test_a_fault_in_the_scheduler_fails_its_callers_and_the_health_check(tiny, monkeypatch, caplog):
    with Engine(tiny, platform="cpu") as engine, served(engine) as client:
        monkeypatch.setattr(PrefixCache, "_hits", lambda *_: int(TICKET["state"]["note"]))
        reply = client.post("/v1/systemone", json=TICKET, timeout=10)
        assert (reply.status_code, reply.json()["code"]) == (503, "not_ready")
        assert client.get("/health/live").json() == {"status": "failed"}
        with pytest.raises(RequestError, match="scheduler has failed"):
            engine.system_one(**TICKET)
    assert "The scheduler failed with ValueError" in caplog.text
    assert "compressor" not in caplog.text


def test_callers_that_share_a_fault_see_only_their_own_names(thinker, monkeypatch):
    def launch(_, rows):
        if len(rows) == 2:
            raise RequestError("a rank is lost", code="not_ready")
        return real_launch(_, rows)

    real_launch = DecodeRunner.launch
    monkeypatch.setattr(DecodeRunner, "launch", launch)
    question = {"type": "noul", "instructions": "Is it on?"}
    request = {"state": "A fan.", "questions": {"q": question}, "think_mode": "always", "think_budget": 512}
    with served(thinker) as client, ThreadPoolExecutor(2) as pool:

        def send(name):
            return client.post("/v1/systemone/batch", json={"requests": {name: request}}).json()["error"]["param"]

        assert list(pool.map(send, ["alice", "bob"])) == ["requests.alice", "requests.bob"]


def test_a_valid_question_that_needs_no_tokens_is_answered_beside_a_malformed_one(thinker):
    questions = {"lone": {"type": "choice", "instructions": "Which?", "criteria": {"only": None}}, "bad": {"type": "?"}}
    with served(thinker) as client:
        reply = client.post("/v1/decisions", json={"state": "A fan.", "questions": questions, "none_check": False})
    answers = reply.json()["answers"]
    assert (answers["lone"]["choice"], answers["bad"]["error"]) == ("only", "invalid_question")
