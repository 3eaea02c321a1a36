"""A kernel's source with its constants fixed, and what it takes to launch one. This module imports no HIP."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import resources

from torch import Tensor

LANES = 64  # in a wave


@dataclass(frozen=True)
class Program:
    file: str
    threads: int  # in a workgroup
    constants: tuple[tuple[str, int | str], ...]

    @classmethod
    def of(cls, file: str, threads: int, **constants: int | str) -> "Program":
        return cls(file, threads, tuple(constants.items()))

    def source(self) -> str:
        """One text that needs no other file."""
        constants = (("THREADS", self.threads), *self.constants)
        return "".join(f"#define {name} {value}\n" for name, value in constants) + _with_includes(self.file)


Argument = Tensor | None | int | float  # a pointer, a null pointer, an int and a float
Launcher = Callable[[Program, str, int, Sequence[Argument]], None]  # the program, its kernel, workgroups, arguments


def _with_includes(file: str) -> str:
    text = resources.files(__package__).joinpath(file).read_text()
    return re.sub(r'^#include "(.+)"$', lambda include: _with_includes(include[1]), text, flags=re.MULTILINE)
