"""Makes a Hopper GPU run the path of other NVIDIA GPUs: Ada's tiles and instructions, in 99 KB of shared memory.

As a program, this module is the `oneread` command on that path.
"""

from dataclasses import replace
from pathlib import Path

import pytest

from oneread.platforms import cuda

ADA = (8, 9)
SITE = Path(__file__).with_name("as_ada_site")


def compile_for_ada(monkeypatch):
    """Triton then chooses Ada's instructions, assembles them for the GPU that it finds, and refuses a larger block."""
    import triton
    from triton.compiler import compiler

    monkeypatch.setattr(triton.knobs.runtime, "override_arch", "sm{}{}".format(*ADA))
    monkeypatch.setattr(compiler, "max_shared_mem", lambda device: cuda.SHARED_BYTES)


def install(monkeypatch):
    """Puts this process on Ada's path, and also its ranks and its tuning process, which inherit `sys.path`."""
    install_here(monkeypatch)
    monkeypatch.syspath_prepend(SITE)


def install_here(monkeypatch):
    compile_for_ada(monkeypatch)
    find = cuda.find

    def find_as_ada():
        device = find()  # The new name keeps this path's tuning table and fingerprint apart from the GPU's own.
        tiles = cuda.other_tiles(*ADA, device.processors)
        return replace(device, name=f"{device.name} as Ada", tiles=tiles, native=None, relatives=())

    monkeypatch.setattr(cuda, "find", find_as_ada)


if __name__ == "__main__":
    from oneread.__main__ import main

    install(pytest.MonkeyPatch())
    main()
