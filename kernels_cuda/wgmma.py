"""Writes the inline assembly of a wgmma. It must be generated, because the instruction names each accumulator."""

from typing import NamedTuple

FRAGMENT_REGISTERS = 4


class Operand(NamedTuple):
    """A C++ variable that holds a matrix: a descriptor of shared memory, or else a `Fragment` in registers."""

    name: str
    in_registers: bool = False

    @property
    def inputs(self) -> list[str]:
        if self.in_registers:
            return [f'"r"({self.name}.pairs[{index}])' for index in range(FRAGMENT_REGISTERS)]
        return [f'"l"({self.name})']


def wgmma(
    columns: int, first: Operand, second: str, int8: bool = False, transposed: bool = False, adding: str | None = None
) -> str:
    """Return a statement that adds the product of `first`, [64, K], and `second`, [columns, K], to the array `sums`.

    K is 32 bytes. `second` names a descriptor, and with `transposed` its matrix is [K, columns]. If `adding` names an
    int, the product replaces the sums while that is 0.
    """
    count = columns // 2
    outputs = [f'"+{"r" if int8 else "f"}"(sums[{index}])' for index in range(count)]
    inputs = [*Operand(second).inputs, *first.inputs, *([f'"r"({adding})'] if adding else [])]
    operands = [
        _vector(0, count),
        _vector(count + 1, FRAGMENT_REGISTERS) if first.in_registers else f"%{count + 1}",
        f"%{count}",
        "adding" if adding else "1",
    ]
    if not int8:  # Neither matrix is negated. Each one in shared memory then says whether it is transposed.
        operands += ["1", "1", *([] if first.in_registers else ["0"]), str(int(transposed))]
    types = "k32.s32.s8.s8" if int8 else "k16.f32.bf16.bf16"
    code = f"wgmma.mma_async.sync.aligned.m64n{columns}{types} {', '.join(operands)};"
    if adding:
        code = f"{{ .reg .pred adding; setp.ne.b32 adding, %{count + len(inputs) - 1}, 0; {code} }}"
    return f'asm volatile("{code}" : {", ".join(outputs)} : {", ".join(inputs)});'


def _vector(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{first + index}" for index in range(count)) + "}"
