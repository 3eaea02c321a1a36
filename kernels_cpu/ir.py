"""Writes LLVM IR with Python's operators, `for` and `with`.

Nothing here computes. `a + b` appends an addition to the `Code`, and a `for` over `Code.loop` runs its body once, to
emit it. No fast-math flag is ever set, so LLVM neither reorders a sum nor fuses a product into one.
"""

import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

LANES = 16
BITS = {"i1": 1, "i8": 8, "i16": 16, "half": 16, "bfloat": 16, "i32": 32, "float": 32, "i64": 64, "double": 64}


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar or a vector. An operator repeats a scalar, or a Python number, across the other operand's lanes."""

    code: "Code"
    name: str
    element: str  # "ptr", or a key of BITS
    lanes: int = 1

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a Value is not known until the kernel runs: use Code.when or Value.select")

    @property
    def type(self) -> str:
        return type_of(self.element, self.lanes)

    def __add__(self, other: "Operand") -> "Value":
        return self._arithmetic("add", "fadd", other)

    def __sub__(self, other: "Operand") -> "Value":
        return self._arithmetic("sub", "fsub", other)

    def __mul__(self, other: "Operand") -> "Value":
        return self._arithmetic("mul", "fmul", other)

    def __truediv__(self, other: "Operand") -> "Value":
        return self._arithmetic("", "fdiv", other)

    def __floordiv__(self, other: "Operand") -> "Value":
        """Neither operand may be negative, here or in `%`."""
        return self._arithmetic("udiv", "", other)

    def __mod__(self, other: "Operand") -> "Value":
        return self._arithmetic("urem", "", other)

    def __and__(self, other: "Operand") -> "Value":
        return self._arithmetic("and", "", other)

    def __or__(self, other: "Operand") -> "Value":
        return self._arithmetic("or", "", other)

    def __xor__(self, other: "Operand") -> "Value":
        return self._arithmetic("xor", "", other)

    def __lshift__(self, other: "Operand") -> "Value":
        return self._arithmetic("shl", "", other)

    def __rshift__(self, other: "Operand") -> "Value":
        """Zeros are shifted in."""
        return self._arithmetic("lshr", "", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: float) -> "Value":
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> "Value":
        return self.like(other) / self

    def __neg__(self) -> "Value":
        return self * -1

    def __abs__(self) -> "Value":
        return self.intrinsic("fabs")

    def __lt__(self, other: "Operand") -> "Value":
        return self._arithmetic("icmp slt", "fcmp olt", other, "i1")

    def __gt__(self, other: "Operand") -> "Value":
        return self._arithmetic("icmp sgt", "fcmp ogt", other, "i1")

    def __ge__(self, other: "Operand") -> "Value":
        return self._arithmetic("icmp sge", "fcmp oge", other, "i1")

    def equals(self, other: "Operand") -> "Value":
        return self._arithmetic("icmp eq", "fcmp oeq", other, "i1")

    def differs(self, other: "Operand") -> "Value":
        return self._arithmetic("icmp ne", "fcmp une", other, "i1")

    def select(self, if_true: "Value", if_false: "Operand") -> "Value":
        return if_true.result(f"select {self}, {if_true}, {if_true.like(if_false)}")

    def at_most(self, limit: "Operand") -> "Value":
        """NaN stays NaN, here and in `at_least`."""
        return (self > limit).select(self.like(limit), self)

    def at_least(self, limit: "Operand") -> "Value":
        return (self < limit).select(self.like(limit), self)

    def intrinsic(self, name: str, *others: "Operand") -> "Value":
        """Call one of LLVM's elementwise intrinsics, such as "sqrt"."""
        suffix = self.element.replace("float", "f32")
        suffix = suffix if self.lanes == 1 else f"v{self.lanes}{suffix}"
        return self.code.call(f"llvm.{name}.{suffix}", self.element, self.lanes, self, *map(self.like, others))

    def cast(self, instruction: str, element: str) -> "Value":
        """Convert each lane, with an instruction such as "sitofp"."""
        return self.code.emit(f"{instruction} {self} to {type_of(element, self.lanes)}", element, self.lanes)

    def bits_as(self, element: str) -> "Value":
        lanes = self.lanes * BITS[self.element] // BITS[element]
        return self.code.emit(f"bitcast {self} to {type_of(element, lanes)}", element, lanes)

    def shuffle(self, indices: Iterable[int], second: "Value | None" = None) -> "Value":
        """Pick lanes by their index. The lanes of `second` are numbered after this vector's own."""
        picks = self.code.vector("i32", indices)
        return self.code.emit(
            f"shufflevector {self}, {self if second is None else second}, {picks}", self.element, picks.lanes
        )

    def splat(self, lanes: int = LANES) -> "Value":
        first = f"insertelement {type_of(self.element, lanes)} poison, {self}, i32 0"
        return self.code.emit(first, self.element, lanes).shuffle([0] * lanes)

    def split(self) -> list["Value"]:
        """Cut a wide vector into ones of 16 lanes."""
        return [self.shuffle(range(first, first + LANES)) for first in range(0, self.lanes, LANES)]

    def lane(self, index: int) -> "Value":
        return self.code.emit(f"extractelement {self}, i32 {index}", self.element)

    def like(self, other: "Operand") -> "Value":
        """Return `other` with this value's type."""
        if not isinstance(other, Value):
            return self.code.constant(self.element, other, self.lanes)
        return other.splat(self.lanes) if other.lanes < self.lanes else other

    def result(self, instruction: str) -> "Value":
        """Emit an instruction whose result has this value's type."""
        return self.code.emit(instruction, self.element, self.lanes)

    def _arithmetic(self, on_integers: str, on_floats: str, other: "Operand", element: str | None = None) -> "Value":
        second = self.like(other)
        first = second.like(self)
        instruction = on_floats if self.element == "float" else on_integers
        return self.code.emit(f"{instruction} {first}, {second.name}", element or self.element, first.lanes)


Operand = Value | float
Index = Value | int  # An index is an i64.


class Variable:
    """A value that changes in a loop or a branch. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._initial = initial
        self._address = initial.code.stack(initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._initial.result(f"load {self._initial.type}, {self._address}")

    @value.setter
    def value(self, value: Value) -> None:
        value.code.do(f"store {value}, {self._address}")


class Code:
    """The body of one function."""

    def __init__(self, converts_bf16: bool = False) -> None:
        self.converts_bf16 = converts_bf16  # whether the CPU has an instruction that rounds fp32 to bf16
        self._declarations: dict[str, str] = {}
        self._stack: list[str] = []
        self._lines: list[str] = []
        self._numbers = count()

    def module(self, signature: str) -> str:
        lines = [*self._declarations.values(), f"define {signature} {{", *self._stack, *self._lines, "ret void", "}"]
        return "\n".join(lines)

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def emit(self, instruction: str, element: str, lanes: int = 1) -> Value:
        value = Value(self, f"%v{next(self._numbers)}", element, lanes)
        self.do(f"{value.name} = {instruction}")
        return value

    def stack(self, llvm_type: str) -> Value:
        """Reserve room on the stack, once for the whole function, and return its address."""
        address = Value(self, f"%v{next(self._numbers)}", "ptr")
        self._stack.append(f"{address.name} = alloca {llvm_type}, align 64")
        return address

    def call(self, function: str, element: str, lanes: int, *arguments: Value) -> Value:
        return self.emit(self._call(function, type_of(element, lanes), arguments), element, lanes)

    def call_void(self, function: str, *arguments: Value) -> None:
        self.do(self._call(function, "void", arguments))

    def constant(self, element: str, number: float, lanes: int = 1) -> Value:
        literal = _literal(element, number)
        return Value(self, literal if lanes == 1 else f"splat ({element} {literal})", element, lanes)

    def vector(self, element: str, numbers: Iterable[float]) -> Value:
        literals = [f"{element} {_literal(element, number)}" for number in numbers]
        return Value(self, f"<{', '.join(literals)}>", element, len(literals))

    def floats(self, number: float, lanes: int = LANES) -> Value:
        return self.constant("float", number, lanes)

    def index(self, index: Index) -> Value:
        return index if isinstance(index, Value) else self.constant("i64", index)

    @contextmanager
    def when(self, condition: Value, is_rare: bool = False) -> Iterator[None]:
        """Emit a block that runs only if the condition holds."""
        if is_rare:
            condition = condition.intrinsic("expect", 0)
        then, after = (f"b{next(self._numbers)}" for _ in range(2))
        self.do(f"br {condition}, label %{then}, label %{after}\n{then}:")
        yield
        self.do(f"br label %{after}\n{after}:")

    def until(self, variable: Variable, stop: Index) -> Iterator[Value]:
        """Loop until the body has set the variable to `stop`. Yields its value."""
        test = f"b{next(self._numbers)}"
        self.do(f"br label %{test}\n{test}:")
        current = variable.value
        with self.when(current.differs(stop)):
            yield current
            self.do(f"br label %{test}\nunreachable{next(self._numbers)}:")

    def loop(self, stop: Index, start: Index = 0, step: Index = 1) -> Iterator[Value]:
        """Loop over range(start, stop, step)."""
        counter = Variable(self.index(start))
        running = Variable(counter.value < stop)
        for _ in self.until(running, 0):
            current = counter.value
            yield current
            counter.value = current + step
            running.value = counter.value < stop

    def _call(self, function: str, returns: str, arguments: Iterable[Value]) -> str:
        self._declarations[function] = f"declare {returns} @{function}({', '.join(each.type for each in arguments)})"
        return f"call {returns} @{function}({', '.join(map(str, arguments))})"


def type_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def fma(a: Value, b: Operand, c: Operand) -> Value:
    """Return a * b + c, rounded once."""
    return a.intrinsic("fma", b, c)


def _literal(element: str, number: float) -> str:
    if element != "float":
        return str(int(number))
    # LLVM spells a float as the bits of the double that equals it.
    [rounded] = struct.unpack("f", struct.pack("f", number))
    return "0x" + struct.pack(">d", rounded).hex()
