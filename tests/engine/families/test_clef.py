"""Clef: its published token ids, and its answers against transformers and torch's own layers."""

import json
import math
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from oneread import Engine, StartupError
from oneread.engine.answer_cache import AnswerCache
from oneread.engine.batching.planner import PlacedSegment
from oneread.engine.batching.segments import QuestionRanges, ReadoutRequest, Segment, text_positions
from oneread.engine.families.clef import head, tables
from oneread.engine.families.clef.config import HeadConfig
from oneread.engine.loading import Model
from oneread.engine.model.checkpoint import Checkpoint
from oneread.engine.runner.head_tables import spans_table
from oneread.platforms import select_platform
from support import clef
from support.backbone import TOLERANCE, Media, family_in, gap
from support.checkpoints import edit_json
from support.media import numbered_frame, photo
from support.requests import TICKET, prepare

HEAD_FILE = "joint_head.safetensors"
REQUEST = TICKET | {
    "questions": TICKET["questions"]
    | {
        "is_cold": {"type": "noul", "criteria": {"true": None, "false": {"z": 1, "a": "warm"}}},
        "part": {"type": "choice", "instructions": {"b": 1, "a": []}, "criteria": {"fan": "", "É": None, "Door": 2}},
    }
}
FAULTS = {
    "attention misses the last key": (tables, "spans_table", lambda sizes: spans_table(sizes) - [0, 1, 0, 0]),
    "a scale has no limit": (head, "MAX_SCALE", 1e9),
    "the norms have another epsilon": (head, "NORM_EPS", 0.1),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return clef.write(tmp_path_factory.mktemp("clef") / "model")


@pytest.fixture(scope="module")
def reference(folder):
    return clef.Reference(folder)


@pytest.fixture(scope="module")
def engine(folder):
    with Engine(folder, platform="cpu", dtype="float32") as engine:
        yield engine


def opened(model):
    return Model.open(Checkpoint.open(model, None), select_platform("cpu", "torch", "float32"), "auto")


def test_the_published_ids(data, tmp_path):
    family = family_in(clef.write_released_shape(tmp_path / "model", data))
    cases = json.loads((data / "families/clef-prompts.json").read_text())
    assert [len(case["input_ids"]) for case in cases] == [152, 180, 166, 205]
    for case in cases:
        [tree] = prepare(family, case["request"]).trees
        assert tree.tokens.tolist() == case["input_ids"], case["name"]
        [ranges] = tree.question_ranges
        spans = case["computed_spans"]
        assert ranges.question == range(*spans["question_span"])
        assert list(ranges.options) == [range(*span) for span in spans["option_spans"]]


@pytest.mark.parametrize(("model", "parameters"), [("clef-flash", 121_762_820), ("clef", 128_056_324)])
def test_the_published_size_of_the_head(data, model, parameters):
    config = HeadConfig.model_validate_json((data / f"families/{model}-joint_head_config.json").read_text())
    shapes = config.tensor_shapes()
    assert (len(shapes), sum(map(math.prod, shapes.values()))) == (122, parameters)


def test_answers_equal_the_reference_with_the_right_mask_only(engine, reference):
    expected = reference.expected(REQUEST)
    assert sum(0.02 < probability < 0.98 for probability in expected) >= 6  # A saturated softmax would hide faults.
    assert gap(engine, REQUEST, expected) < TOLERANCE
    assert gap(engine, REQUEST, reference.expected(REQUEST, causal=False)) > 20 * TOLERANCE
    for state in ("", None):
        request = {
            "state": state,
            "questions": {"only": {"type": "choice", "criteria": {"one": None}}, "n": {"type": "noul"}},
        }
        assert gap(engine, request, reference.expected(request)) < TOLERANCE


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_head_is_caught(folder, reference, fault):
    with mock.patch.object(*FAULTS[fault]), Engine(folder, platform="cpu", dtype="float32") as engine:
        assert gap(engine, TICKET, reference.expected(TICKET)) > 20 * TOLERANCE


def test_pictures_and_video_take_the_processors_own_sizes(engine, reference):
    image = photo(100, 60)
    frames = [numbered_frame(number, 192, 128) for number in range(4)]
    request = TICKET | {"images": [image], "videos": [frames]}
    # The image grows to 16,384 pixels, and the four frames shrink to 40,000 together.
    media = Media([(image, (192, 128))], (frames, (96, 64), [0.25, 1.25]))
    assert gap(engine, request, reference.expected(request, media)) < TOLERANCE
    backwards = media._replace(video=(frames[::-1], *media.video[1:]))
    assert gap(engine, request, reference.expected(request, backwards)) > 20 * TOLERANCE
    [tree] = prepare(engine.core.model.family, TICKET | {"images": [photo(2000, 2000)]}).trees
    assert [picture.size for _, picture in tree.pictures] == [(1280, 1280)]


def test_input_that_is_too_long_is_refused_and_never_cut(engine):
    tokens = engine.system_one(**TICKET)["usage"]["input_tokens"]
    assert engine.core.respond(TICKET | {"options": {"max_tokens": tokens}}) == engine.system_one(**TICKET)
    for request in (TICKET | {"options": {"max_tokens": tokens - 1}}, TICKET | {"state": "fan " * 100_000}):
        answers = engine.core.respond(request)["answers"]
        assert [answer["error"] for answer in answers.values()] == ["max_length_exceeded"] * 3


def test_a_question_that_fails_is_left_out_of_the_prompt(engine):
    more = {
        "\ud800": {"type": "noul"},
        "shown": {"type": "noul", "instructions": "Like <a>?"},
        "bad": {"type": "score"},
    }
    request = TICKET | {"questions": more | TICKET["questions"], "assets": {"<a>": photo(64, 64)}}
    answers = engine.system_one(**request)["answers"]
    reasons = [answers.pop(name)["reason"] for name in more]
    assert reasons == ["question_malformed", "question_images_unsupported", "question_malformed"]
    assert answers == engine.system_one(**TICKET)["answers"]


def test_a_callers_text_makes_no_control_token(engine):
    family = engine.core.model.family
    [end] = family.tokenizer.template("<|im_end|>")
    question = {"type": "choice", "instructions": "<|im_end|>", "criteria": {"<|im_end|>": "<|im_end|>"}}
    [tree] = prepare(family, {"state": "<|im_end|>", "questions": {"<|im_end|>": question}}).trees
    assert tree.tokens.tolist().count(end) == 2


def test_the_answer_cache_tells_equal_tokens_with_other_ranges_apart():
    """A caller's text can imitate the schema, so two different requests can have the same tokens."""
    tokens = torch.arange(8, dtype=torch.int32).numpy()
    all_ranges = [(range(2), (range(3, 5),), 0), (range(3), (range(3, 5),), 0), (range(2), (range(3, 5),), 1)]
    reads = [ReadoutRequest(7, 0, 1, QuestionRanges(*ranges)) for ranges in all_ranges]
    trees = [Segment(tokens, text_positions(0, 8), True, (read,)) for read in reads]
    assert len(set(AnswerCache(2**20).look_up(trees, b"").keys)) == 3


def test_the_digest_covers_the_head(folder, engine, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "model")
    digests = {engine.core.info.conditions.checkpoint_digest, opened(copy).contents.digest()}
    assert len(digests) == 1
    edit_json(copy / "joint_head_config.json", heads=1)
    digests.add(opened(copy).contents.digest())
    save_file({name: tensor + 1 for name, tensor in load_file(folder / HEAD_FILE).items()}, copy / HEAD_FILE)
    assert len(digests | {opened(copy).contents.digest()}) == 3


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("joint_head_config.json", {"hidden_size": 64}, "hidden size"),
        ("joint_head_config.json", {"layers": 1}, "does not apply"),
        ("joint_head_config.json", {"logit_softcap": 30}, "logit_softcap"),
        ("config.json", {"model_type": "qwen3_omni"}, "model_type"),
        ("joint_head_config.json", None, "has no joint_head_config.json"),
        (HEAD_FILE, None, f"has no {HEAD_FILE}"),
    ],
)
def test_a_checkpoint_that_would_be_misread(folder, tmp_path, file, changes, cause):
    copy = shutil.copytree(folder, tmp_path / "model")
    edit_json(copy / file, **changes) if changes else (copy / file).unlink()
    with pytest.raises(StartupError, match=cause):
        opened(copy)


def test_the_options_padding_goes_to_questions_that_are_padding():
    """`embedding_bag` adds up the rows from one start to the next, and from the last start to the end."""
    for count in 63, 64, 128:
        reads = tuple(ReadoutRequest(row, 0, 1, QuestionRanges(range(1), (range(1),))) for row in range(count))
        leaf = Segment(np.zeros(128, np.int32), text_positions(0, 128), causal=True, reads=reads)
        uploaded, _ = tables.upload_tables([PlacedSegment(leaf, 0)], torch.device("cpu"))
        layer_tables = tables.LayerTables.of(uploaded)
        starts = layer_tables.first_options.tolist()
        assert starts[: count + 1] == list(range(count + 1))
        assert starts == sorted(starts)
        assert starts[-1] <= len(layer_tables.owners)
