"""Files that version 0.1.0 wrote still open whole. Never regenerate them with a later version."""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from oneread.bench.results import Results
from oneread.launcher.cli import app
from oneread.platforms import cuda, tuning_table
from oneread.platforms.gemms import GemmShape
from oneread.platforms.kernels import triton_kernels
from oneread.platforms.tuning_table import TuningTable

HERE = Path(__file__).parent
RESULTS = ["bench-cpu.json", "bench-h200-soak.json", "bench-h200-thoughts.json"]


@pytest.mark.parametrize("name", RESULTS)
def test_a_benchmark_result_loses_no_field(name):
    read = Results.read(HERE / name).model_dump(mode="json", by_alias=True, exclude_unset=True)
    assert read == json.loads((HERE / name).read_text())


@pytest.mark.parametrize("name", RESULTS)
def test_a_benchmark_result_is_reported(name):
    run = CliRunner().invoke(app, ["bench", "report", str(HERE / name)], catch_exceptions=False)
    assert run.exit_code == 0
    rows = json.loads((HERE / name).read_text())["workloads"]
    assert rows
    assert [row["name"] for row in rows if row["name"] not in run.output] == []


@pytest.fixture
def own_table(tmp_path, monkeypatch):
    """Installs the released table under a device name for which no table ships, so every choice comes from it."""
    monkeypatch.setattr(tuning_table, "cache_folder", lambda: tmp_path)
    (tmp_path / "tables").mkdir()
    return Path(shutil.copy(HERE / "tuning-table.json", tmp_path / "tables/nvidia-h200-nvl.json"))


def test_a_tuning_table_still_chooses_its_gemms(own_table, caplog):
    pytest.importorskip("cuda.bindings")
    gemms = triton_kernels(
        cuda.hopper_tiles(132), cuda.hopper_gemms(132), TuningTable.for_device("NVIDIA H200 NVL")
    ).linear
    assert gemms.choose(GemmShape("int8", "add", 5120, 6144), 64).name == "cuda 64x80 split"
    assert gemms.choose(GemmShape("int8", "swiglu", 34816, 5120), 4096).name == "cuda 128x256 shared"
    assert gemms.choose(GemmShape("bf16", "store", 96, 5120), 1000).name == "triton 64x64"
    assert caplog.messages == []


def test_a_tuning_table_loses_nothing_when_more_is_tuned(own_table):
    expected = json.loads(own_table.read_text())
    expected["shapes"]["bf16 add 64x64"] = {"64": {"triton 64x64": 2.0}}
    TuningTable(device="NVIDIA H200 NVL", shapes={"bf16 add 64x64": {64: {"triton 64x64": 2.0}}}).store()
    assert json.loads(own_table.read_text()) == expected
