"""The size of the prefix cache, by default and on request."""

from types import SimpleNamespace

from oneread.engine.batching.prefix_cache import NO_RESERVE
from oneread.engine.runner.executor import RunnerConfig
from oneread.engine.runner.sizing import with_cache

MIB = 2**20


def sized(is_gpu, slot_mib=0, asked=None, thoughts=0):
    """A page takes 1 MiB, and 32 GiB are free."""
    platform = SimpleNamespace(is_gpu=is_gpu)
    decoder = SimpleNamespace(platform=platform, bytes_per_slot=slot_mib * MIB, bytes_per_page=MIB)
    return with_cache(RunnerConfig(64, thoughts=thoughts), decoder, 32 * 2**30, asked, causal=bool(thoughts))


def test_a_cpus_default_cache_is_small_unless_more_is_asked_for():
    assert sized(is_gpu=True).pages == 4096
    assert sized(is_gpu=False).pages == 256
    assert sized(is_gpu=False, asked=2**31).pages == 2048


def test_a_cpus_default_cache_holds_a_state_and_its_prefix_even_for_a_large_model():
    config = sized(is_gpu=False, slot_mib=150)
    assert (config.slots, config.prefix_caching) == (2, True)


def test_only_a_gpus_cache_uses_the_room_for_thoughts():
    assert sized(is_gpu=True, slot_mib=20, thoughts=3).reserve == NO_RESERVE
    assert sized(is_gpu=False, slot_mib=20, thoughts=3).reserve == (6, 240)
