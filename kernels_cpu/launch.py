"""Runs a kernel's tasks on torch's threads. Each takes the next task that is left, so fast cores take more."""

import ctypes
from array import array
from collections.abc import Callable, Iterator
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import compiler
from .arrays import Array
from .instruction_sets import InstructionSet
from .ir import Code, Value, Variable

Argument = Tensor | int | float | None
# The threads read their arguments from a block of int64 words. It starts with the number of tasks that have been taken,
# which is in a cache line of its own, and then the number of all tasks.
TASK_COUNT_WORD = 8
ROW_TASKS_PER_THREAD = 4


class Task(NamedTuple):
    """A kernel's first argument."""

    code: Code
    isa: InstructionSet
    number: Value
    tasks: Value  # This is how many there are.
    thread: Value  # This indexes a tensor from `scratch`.

    def share(self, total: Value) -> Iterator[Value]:
        """Loop over this task's part of range(total)."""
        return self.code.loop(total * (self.number + 1) // self.tasks, start=total * self.number // self.tasks)


def launch(
    kernel: Callable[..., None], isa: InstructionSet, tasks: int, *arguments: Argument, **constants: Any
) -> None:
    """Run kernel(task, *arguments, **constants) for each task. Tensors reach it as `Array`s, and numbers as `Value`s.

    It is compiled for the constants and for the arguments' types, but for no size.
    """
    words = array("q", [0] * TASK_COUNT_WORD + [tasks])
    types: list[object] = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            *strides, last_stride = argument.stride()
            assert last_stride == 1 or argument.shape[-1] <= 1, "a kernel reads a tensor's last dimension in order"
            words.extend((argument.data_ptr(), *argument.shape, *strides))
            types.append((argument.dtype, argument.dim()))
            continue
        if argument is not None:
            words.frombytes(array("d" if isinstance(argument, float) else "q", [argument]).tobytes())
        types.append(type(argument))
    run(_compiled(kernel, isa, tuple(types), tuple(constants.items())), min(tasks, torch.get_num_threads()), words)


def run(machine_code: compiler.MachineCode, threads: int, words: "array[int]") -> None:
    if _parallel_for()(0, threads, 1, machine_code.address, words.buffer_info()[0]):
        raise RuntimeError("torch could not run a CPU kernel on its threads")


def scratch(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return [threads, *shape], so that each thread has room of its own."""
    return torch.empty(torch.get_num_threads(), *shape, dtype=dtype)


def live_entries(table: Tensor) -> int:
    """Count the entries in use in a table of `Chunk`s or `Scan`s. They come first, and each has a size."""
    return int(np.count_nonzero(table.numpy()[:, 1]))


def row_tasks(rows: int) -> int:
    """Return how many tasks to cut these rows into, for a kernel that loops over `Task.share`."""
    return min(rows, ROW_TASKS_PER_THREAD * torch.get_num_threads())


@cache
def _parallel_for() -> Callable[..., int]:
    """This function is part of torch's stable C interface. ctypes releases the interpreter lock while it runs."""
    [library] = (path for path in Path(torch.__file__).with_name("lib").glob("*torch_cpu.*") if path.suffix != ".lib")
    function = ctypes.CDLL(str(library)).torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
    return function


@cache
def _compiled(
    kernel: Callable[..., None], isa: InstructionSet, types: tuple[Any, ...], constants: tuple[tuple[str, Any], ...]
) -> compiler.MachineCode:
    code = Code(converts_bf16=isa.has_amx)
    places = count(TASK_COUNT_WORD)

    def next_word(element: str = "i64") -> Value:
        address = code.emit(f"getelementptr i64, ptr %words, i64 {next(places)}", "ptr")
        return code.emit(f"load {element}, {address}", element)

    def read(kind: Any) -> Array | Value | None:
        if isinstance(kind, tuple):
            dtype, dims = kind
            address = next_word("ptr")
            shape, strides = ([next_word() for _ in range(length)] for length in (dims, dims - 1))
            return Array(address, dtype, tuple(shape), (*strides, 1))
        if kind is type(None):
            return None
        return next_word("double").cast("fptrunc", "float") if kind is float else next_word()

    def take_task() -> Value:
        return code.emit("atomicrmw add ptr %words, i64 1 monotonic", "i64").at_most(tasks)

    tasks = next_word()
    arguments = list(map(read, types))
    taken = Variable(take_task())
    for number in code.until(taken, tasks):
        kernel(Task(code, isa, number, tasks, Value(code, "%thread", "i64")), *arguments, **dict(constants))
        taken.value = take_task()
    return compiler.load(code.module(f"void @{compiler.ENTRY}(i64 %thread, i64 %end, ptr %words) nounwind"), isa)
