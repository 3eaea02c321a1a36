"""The routes, over a real socket."""

import json
import socket

import httpx
import pytest

from oneread import StartupError
from oneread.server import app
from oneread.server.serving import bind, serving_in_background
from support.requests import TICKET, sized


@pytest.fixture(scope="module")
def client(engine):
    with (
        serving_in_background(engine) as port,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client,
    ):
        yield client


def ask(client, body):
    return client.post("/v1/systemone", content=json.dumps(body), timeout=60)


@pytest.mark.parametrize("model", [None, "tiny", "jev-latest"])
def test_the_answer_is_the_engines_to_the_bit(client, engine, model):
    reply = ask(client, TICKET | {"model": model, "temperature": 0})
    assert (reply.status_code, reply.json()) == (200, engine.system_one(**TICKET))


def test_ids_come_back_as_they_were_sent(client):
    ids = ["<b>\n", "ü🙂", "\ud800"]
    questions = {name: {"type": "noul"} for name in ids}
    assert list(ask(client, {"state": "", "questions": questions}).json()["answers"]) == ids


def test_a_malformed_question_fails_the_request_and_not_the_next(client):
    before = ask(client, TICKET).json()
    reply = ask(client, TICKET | {"questions": TICKET["questions"] | {"bad": {"type": "score", "criteria": []}}})
    assert reply.status_code == 422
    [detail] = reply.json()["detail"]
    assert detail["loc"] == ["body", "questions", "bad"]
    assert "1 to 10 levels; this one has 0" in detail["msg"]
    assert ask(client, TICKET).json() == before


def test_a_long_question_is_a_400_with_the_count_and_the_limit(client, engine):
    request = sized(engine.model.family, 900, [100, 125])
    reply = ask(client, request)
    assert reply.status_code == 400
    body = reply.json()
    assert (body["detail"]["error_type"], body["question"], body["limit"]) == ("max_tokens_exceeded", "q1", 1024)
    assert "1025 tokens" in body["message"]
    assert ask(client, request | {"options": {"long_context": True}}).status_code == 200


@pytest.mark.parametrize(
    "content", [b"", b"[]", b"{", b"\xff", b'{"state": 1e999, "questions": {"q": {"type": "noul"}}}']
)
def test_a_body_that_is_no_request_is_a_422(client, content):
    assert client.post("/v1/systemone", content=content).status_code == 422


def test_another_model_is_a_404(client):
    reply = ask(client, TICKET | {"model": "other"})
    assert (reply.status_code, reply.json()["code"]) == (404, "model_not_found")


def test_a_large_body_is_a_413_with_or_without_a_length(client, monkeypatch):
    monkeypatch.setattr(app, "MAX_BODY_BYTES", 100)
    for content in (b" " * 101, iter([b" " * 60] * 2)):
        assert client.post("/v1/systemone", content=content).status_code == 413


def test_models_and_health(client, engine):
    models = client.get("/v1/models").json()["models"]
    assert [model["name"] for model in models] == ["tiny", "jev-latest", "jev-preview"]
    assert {"description", "release_date"} < set(models[0])
    assert models[0]["fingerprint"] == engine.card.conditions.fingerprint
    assert client.get("/health").json() == {"status": "ready", "model": "tiny"}


def test_a_port_in_use_is_a_clear_error():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(StartupError, match="in use"):
        bind(*taken.getsockname())
