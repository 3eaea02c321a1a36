"""How tuning tables are read and stored, and which GEMM they select."""

import json
from types import SimpleNamespace

import pytest
import torch

from oneread import StartupError
from oneread.platforms import cuda, tuning_table
from oneread.platforms.gemms import Candidate, Gemms, GemmShape
from oneread.platforms.tuning_table import TuningTable

SHAPE = GemmShape("int8", "add", 5120, 6144)
VERSION_1 = """{"format": "oneread-tuning", "format_version": 1, "device": "A GPU/2", "shapes": {"int8 add 5120x6144": {
    "64": {"triton small": 3, "cuda small": 2, "vendor BLAS": 1}, "256": {"triton large": 5, "cuda retired": 4}}}}"""


@pytest.fixture(autouse=True)
def own_table(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning_table, "cache_folder", lambda: tmp_path)
    (tmp_path / "tables").mkdir()
    return tmp_path / "tables/a-gpu-2.json"


def choices(table, *names, shape=SHAPE):
    gemms = Gemms([Candidate(*name.split(" ", 1), "int8", print) for name in names], table)
    return [gemms.choose(shape, rows).name for rows in (8, 64, 65, 9999)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_version_1_table_gives_the_fastest_candidate_that_is_allowed(own_table, encoding):
    own_table.write_text(VERSION_1, encoding, newline="\r\n")
    table = TuningTable.for_device("A GPU/2")
    triton = ["triton default", "triton small", "triton large"]
    assert choices(table, *triton) == ["triton small"] * 2 + ["triton large"] * 2
    assert choices(table, *triton, "cuda small") == ["cuda small"] * 2 + ["triton large"] * 2
    assert choices(table, *triton, "vendor BLAS")[0] == "vendor BLAS"
    assert choices(table, *triton, shape=SHAPE._replace(depth=64)) == ["triton default"] * 4


def test_tuning_a_second_model_keeps_the_first_and_goes_over_the_shipped_table():
    shipped = TuningTable.for_device("NVIDIA H200").shapes
    mine = [{str(SHAPE): {64: {"triton mine": 1.0}}}, {"bf16 add 64x64": {64: {"triton mine": 2.0}}}]
    for shapes in mine:
        TuningTable(device="NVIDIA H200", shapes=shapes).store()
    assert str(SHAPE) in shipped
    assert TuningTable.for_device("NVIDIA H200").shapes == shipped | mine[0] | mine[1]


@pytest.mark.parametrize(
    "content", ["", VERSION_1[:-9], "[]", VERSION_1.replace('"format_version": 1', '"format_version": 2')]
)
def test_a_damaged_or_newer_table_is_named_and_left_as_it_is(own_table, content):
    own_table.write_text(content)
    for use in (lambda: TuningTable.for_device("A GPU/2"), TuningTable(device="A GPU/2").store):
        with pytest.raises(StartupError, match=r"a-gpu-2\.json is not a tuning table"):
            use()
    assert own_table.read_text() == content


def test_the_shipped_tables_name_only_candidates_that_exist():
    pytest.importorskip("cuda.bindings")
    from oneread.platforms.kernels import triton_kernels

    known = {gemm.name for gemm in triton_kernels(cuda.hopper_tiles(132), cuda.hopper_gemms(132)).linear.candidates}
    shapes = [
        rows for path in tuning_table.SHIPPED.iterdir() for rows in json.loads(path.read_text())["shapes"].values()
    ]
    named = {name for by_rows in shapes for times in by_rows.values() for name in times}
    assert named - known == {"vendor BLAS"}


@pytest.mark.parametrize(
    ("name", "major", "processors", "borrows"),
    [
        ("NVIDIA H100 80GB HBM3", 9, 132, True),
        ("NVIDIA GH200 480GB", 9, 132, True),
        ("NVIDIA H100 PCIe", 9, 114, False),
        ("Another architecture", 10, 132, False),
    ],
)
def test_a_hopper_with_as_many_sms_starts_from_the_shipped_tables(monkeypatch, name, major, processors, borrows):
    gpu = SimpleNamespace(name=name, major=major, minor=0, multi_processor_count=processors)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    for function, result in {"is_available": True, "current_device": 0, "get_device_properties": gpu}.items():
        monkeypatch.setattr(torch.cuda, function, lambda *_, result=result: result)
    names = cuda.find().table_names
    assert names[0] == name
    assert (str(SHAPE) in TuningTable.for_device(*names).shapes) == borrows
    mine = {64: {"triton mine": 1.0}}
    TuningTable(device=name, shapes={str(SHAPE): mine}).store()
    assert TuningTable.for_device(*names).shapes[str(SHAPE)] == mine
