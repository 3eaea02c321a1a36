import pytest
import torch

from oneread.platforms import cuda, rocm, select_platform
from oneread.platforms.kernels import triton_kernels
from support.forests import segment, tables
from support.tensors import DEVICE

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def _repaired_interpreter(monkeypatch):
    if not torch.cuda.is_available():
        from support import interpreter

        interpreter.repair(monkeypatch)


@pytest.fixture(params=["own", "portable"] if torch.cuda.is_available() else ["gfx942", "hopper"])
def tiles(request):
    """On a GPU, the tables that can run on it. Elsewhere both vendors' tables, through Triton's interpreter."""
    if request.param == "own":
        return select_platform("auto", "triton", "auto").device.tiles
    return {"gfx942": rocm.tiles, "hopper": cuda.hopper_tiles, "portable": cuda.portable_tiles}[request.param](304)


@pytest.fixture
def kernels(tiles):
    return triton_kernels(tiles)


@pytest.fixture
def slab():
    [slab] = tables([segment(65, segment(1), segment(63)), segment(2)], DEVICE).slabs
    return slab


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
