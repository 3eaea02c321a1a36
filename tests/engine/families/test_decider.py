"""Perplexity Decider: its published token ids, its answers against transformers, and what is refused."""

import json
import shutil

import pytest
import transformers

from oneread import Engine, RequestError, StartupError
from oneread.engine.batching.segments import paths
from support import decider
from support.backbone import TOLERANCE, family_in, gap
from support.checkpoints import edit_json, write_json
from support.media import clip, photo
from support.requests import TICKET, prepare, probabilities, start, workload


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("decider")
    return {release: decider.write(root / release, release) for release in decider.RELEASES}


@pytest.fixture(scope="module")
def joint(folders):
    with Engine(folders["v1.2"], platform="cpu", dtype="float32") as engine:
        yield engine


@pytest.fixture
def released(data, tmp_path):
    return decider.write_released_shape(tmp_path / "model", data)


def test_the_published_ids_of_v1_3(data, released):
    family = family_in(released)
    cases = json.loads((data / "families/pplx-v1.3-prompts.json").read_text())
    assert len(cases) == 7
    for name, case in cases.items():
        [tree] = prepare(family, {"state": case["state"], "questions": {"q": case["question"]}}).trees
        assert tree.tokens.tolist() == case["ids"], name
        assert ([read.offset for read in tree.reads], tree.causal) == ([len(case["ids"]) - 1], False)
    assert (family.token_limit(long_context=False), family.settings.max_pixels) == (32_768, 1_638_400)


def test_the_published_count_of_v1_2(released):
    write_json(released / "joint_config.json", decider.JOINT_CONFIGS["v1.2"])
    question = {"type": "choice", "criteria": {"A": "Open the settings menu", "B": "Save the work"}}
    state = "Battery 18%. One window is focused; the command bar is visible."
    [tree] = prepare(family_in(released), {"state": state, "questions": {"q": question}}).trees
    assert (len(tree.tokens), tree.reads[0].offset) == (103, 93)


@pytest.mark.parametrize("release", decider.RELEASES)
def test_prompts_equal_their_whole_text_tokenised_and_usage_counts_each(folders, release):
    family = family_in(folders[release])
    tokenizer = transformers.Qwen2Tokenizer.from_pretrained(folders[release])
    for state in ("", None, "The fan.", "fan  ", "\nfan\n", "7", {"e\u0301": []}):
        request = workload(12) | {"state": state}
        whole = [tokenizer.encode(text, add_special_tokens=False) for text in decider.prompts(release, request)]
        trees = prepare(family, request).trees
        ours = [[token for part in path for token in part.tokens.tolist()] for tree in trees for path in paths(tree)]
        assert ours == whole, state
        assert start(family, request).result().input_tokens == sum(map(len, whole))


@pytest.mark.parametrize("release", decider.RELEASES)
def test_answers_equal_transformers_with_the_right_mask_and_token_only(folders, release):
    folder = folders[release]
    pictured = TICKET | {"images": [photo(1024, 512)]}
    with Engine(folder, platform="cpu", dtype="float32") as engine:
        assert gap(engine, TICKET, decider.expected(folder, release, TICKET)) < TOLERANCE
        # With no max_pixels in its settings, a model shrinks an image to 262,144 pixels.
        assert gap(engine, pictured, decider.expected(folder, release, pictured, [(704, 352)])) < TOLERANCE
        for fault in ({"causal": release != "v1"}, {"shift": 1}):
            assert gap(engine, TICKET, decider.expected(folder, release, TICKET, **fault)) > 20 * TOLERANCE


def test_v1_2_halves_its_questions_until_they_fit(joint):
    request = workload(5)
    asked = list(request["questions"].items())
    halves = [joint.system_one(**request | {"questions": dict(half)}) for half in (asked[:2], asked[2:])]
    lengths = [half["usage"]["input_tokens"] for half in halves]
    response = joint.core.respond(request | {"options": {"max_tokens": max(lengths)}})
    assert response["answers"] == halves[0]["answers"] | halves[1]["answers"]
    assert response["usage"]["input_tokens"] == sum(lengths)
    assert probabilities(response["answers"]) != probabilities(joint.system_one(**request)["answers"])
    failed = joint.core.respond(request | {"options": {"max_tokens": 100}})["answers"].values()
    assert [answer["error"] for answer in failed] == ["max_length_exceeded"] * 5


def test_what_oneread_does_not_run_is_refused_by_name(joint):
    more = {
        "where": {"type": "locate", "instructions": "The fan"},
        "shown": {"type": "noul", "instructions": "Is it like <a>?"},
        "box": {"type": "box", "instructions": "The fan"},
    }
    request = TICKET | {"questions": more | TICKET["questions"], "assets": {"<a>": photo(64, 64)}}
    answers = joint.system_one(**request)["answers"]
    reasons = [answers.pop(name)["reason"] for name in more]
    assert reasons == ["locate_unsupported", "question_images_unsupported", "box_unsupported"]
    assert answers == joint.system_one(**TICKET)["answers"]
    for fields in ({"question_mode": "isolated"}, {"options": {"mode": "isolated"}}):
        with pytest.raises(RequestError, match="isolated mode"):
            joint.core.respond(TICKET | fields)
    with pytest.raises(RequestError, match="no video"):
        joint.system_one(**TICKET, videos=[clip(8)])


def test_a_score_may_have_255_levels(joint):
    question = {"type": "score", "instructions": "How much?", "criteria": list(map(str, range(255)))}
    assert len(joint.system_one(state="fan", questions={"q": question})["answers"]["q"]["legend"]) == 255


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("joint_config.json", {"version": 5}, "version is 5"),
        ("joint_config.json", {"template": "joint-question-inline-readout-v1"}, "must be joint-chunked"),
        ("joint_config.json", {"readout_offset": 1}, "readout_offset"),
        ("decision_config.json", {"default_question_mode": "isolated"}, "isolated"),
        ("decision_config.json", {"attention_mode": "causal"}, "needs noncausal"),
        ("decision_config.json", {"prompt_layout": "live-last"}, "prompt_layout"),
        ("decision_config.json", {"token_ids": [1] * 255}, "does not give the codes"),
        ("joint_config.json", None, "no joint_config.json"),
    ],
)
def test_settings_that_are_not_implemented(folders, tmp_path, file, changes, cause):
    folder = shutil.copytree(folders["v1.3"], tmp_path / "model")
    edit_json(folder / file, **changes) if changes else (folder / file).unlink()
    with pytest.raises(StartupError, match=cause):
        family_in(folder)
