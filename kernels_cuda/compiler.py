"""Compiles CUDA source to a cubin with NVRTC, and caches the result on disk."""

from collections.abc import Mapping
from importlib.resources import files
from typing import Any

from cuda.bindings import nvrtc

from oneread.storage import compiled_once

# Without contraction, each multiplication and addition rounds as it is written.
OPTIONS = (b"--std=c++17", b"--fmad=false")


def checked(returned: tuple[Any, ...]) -> Any:
    """Raise if a call to NVIDIA's bindings failed, and otherwise return the results that follow its status."""
    status, *results = returned
    if status != 0:
        raise RuntimeError(f"CUDA reported {status.name}")
    return results[0] if len(results) == 1 else results


def version() -> str:
    return "{}.{}".format(*checked(nvrtc.nvrtcVersion()))


def compiled(source: str, headers: Mapping[str, str], architecture: str) -> bytes:
    options = [*OPTIONS, f"--gpu-architecture={architecture}".encode()]
    return compiled_once("cuda", (source, headers, options, version()), lambda: _compile(source, headers, options))


def hopper_cubin(file: str, generated_headers: Mapping[str, str]) -> bytes:
    """Compile one of this package's kernels. It may include any of the package's headers, and the generated ones."""
    folder = files(__package__)
    paths = sorted(folder.iterdir(), key=lambda path: path.name)
    headers = {path.name: path.read_text() for path in paths if path.name.endswith(".cuh")}
    return compiled((folder / file).read_text(), {**headers, **generated_headers}, "sm_90a")


def _compile(source: str, headers: Mapping[str, str], options: list[bytes]) -> bytes:
    names = [name.encode() for name in headers]
    texts = [text.encode() for text in headers.values()]
    program = checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", len(headers), texts, names))
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0] != 0:
            messages = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            checked(nvrtc.nvrtcGetProgramLog(program, messages))
            raise RuntimeError(f"NVRTC could not compile a kernel:\n{messages[:-1].decode()}")
        cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
