"""The fixtures that every folder of tests shares, and the skips for missing hardware and packages."""

import gc
import os
from pathlib import Path
from unittest import mock

import huggingface_hub.constants
import pytest
import torch

# Triton reads this variable when a kernel is defined, so it must be set before anything imports Triton.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# With AMX, the default dtype is bf16. This keeps it fp32 on every CPU, here and in subprocesses, so that the tests'
# tolerances hold anywhere. The tests in kernels_cpu/ use AMX all the same.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX512_CORE_BF16")

from oneread import Engine
from oneread.engine.answer_cache import AnswerCache
from support import as_ada, checkpoints

# xdist hands out whole files in order. These take the longest, so they go first and no worker ends far behind.
LONGEST_FILES = {
    "test_compilation.py",
    "test_same_bits.py",
    "test_checking.py",
    "test_manual_samples.py",
    "test_compare.py",
}


def pytest_addoption(parser):
    parser.addoption("--as-ada", action="store_true", help="Make a Hopper GPU run the path of other NVIDIA GPUs.")


def pytest_configure(config):
    if config.getoption("--as-ada"):
        as_ada.install(pytest.MonkeyPatch())


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)


def pytest_collection_finish():
    """Keeps the imported libraries out of garbage collection, which would otherwise scan them again and again."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("torchvision"):
        pytest.importorskip("torchvision", reason="needs torchvision")


@pytest.fixture(scope="session", autouse=True)
def _answer_caches_start_off():
    """Many tests compare a request's bits with those of its repeat, which a cached answer could never fail.

    A test of the cache sets `is_enabled`, or patches `AnswerCache` back in.
    """

    def switched_off(max_bytes):
        cache = AnswerCache(max_bytes)
        cache.is_enabled = False
        return cache

    with mock.patch("oneread.engine.core.AnswerCache", switched_off):
        yield


@pytest.fixture(scope="session", autouse=True)
def _own_cache_and_no_tuning(tmp_path_factory):
    """Keeps the tests out of the user's cache folder, apart from the hub's downloads, and stops a start from tuning.

    A test of the first start takes another cache folder, and patches `tune_once` back in.
    """
    cache = tmp_path_factory.mktemp("user-cache")
    (cache / "oneread").mkdir()
    (cache / "oneread/tables").touch()  # A subprocess lacks the patch, but does not tune if it cannot store a table.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(cache))
        patch.setattr("oneread.engine.tuning.tune_once", lambda *arguments: None)
        yield


@pytest.fixture(scope="session")
def data():
    """Returns the folder of d3's released configs, tokenizer and golden vectors.

    Other people own these files, so they are not in the repository.
    """
    if "ONEREAD_TEST_DATA" not in os.environ:
        pytest.skip("needs the test data, in ONEREAD_TEST_DATA")
    return Path(os.environ["ONEREAD_TEST_DATA"])


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Returns a folder that holds a tiny checkpoint in d3-turbo's layout."""
    return checkpoints.write_d3(tmp_path_factory.mktemp("checkpoints") / "tiny")


@pytest.fixture(scope="session")
def engine(tiny):
    """Yields one CPU engine for the whole session. A test that breaks or closes an engine must start its own."""
    with Engine(tiny, platform="cpu") as engine:
        yield engine
