"""What a GEMM does with its sums: it scales them, adds the bias, applies the activation and writes them out."""

from typing import NamedTuple

from oneread.kernels_torch.int8 import FINE
from oneread.ops.types import STRIP, Epilogue

from .arrays import Array
from .ir import LANES, Value, Variable
from .maths import gelu_erf, gelu_tanh, silu
from .multiply import VNNI_OFFSET

HALVES = range(0, STRIP, LANES)


class Output(NamedTuple):
    out: Array
    bias: Array | None
    x_scales: Array | None
    weight_scales: Array | None
    row_sums: Array | None
    epilogue: Epilogue
    planes: int


class StripEpilogue:
    """Finishes one strip's rows in order, some at a time. `sums` holds the rows from `first_row` to `end_row`."""

    def __init__(self, output: Output, strip: Value, sums: Array, first_row: Value, end_row: Value) -> None:
        self.output = output
        self.first = strip * STRIP
        self.sums = sums
        self.first_row = first_row
        self.end_row = end_row
        self.next_row = Variable(first_row)
        self.offsets, self.scales, self.biases = (
            [vector.load(self.first + half) for half in HALVES] if vector else None
            for vector in (output.row_sums, output.weight_scales, output.bias)
        )

    def finish(self, rows: Value) -> None:
        """Finish up to this many more rows."""
        stop = (self.next_row.value + rows).at_most(self.end_row)
        for row in rows.code.loop(stop, start=self.next_row.value, step=self.output.planes):
            self._finish_row(row, self.sums.after(row - self.first_row))
        self.next_row.value = stop

    def _finish_row(self, row: Value, sums: Array) -> None:
        out, _, x_scales, _, _, epilogue, planes = self.output
        results = []
        for index, half in enumerate(HALVES):
            by_plane = [sums[plane].get(half) for plane in range(planes)]
            if self.offsets:
                by_plane = [exact - self.offsets[index] * VNNI_OFFSET for exact in by_plane]
            if epilogue == "partial":
                for plane, exact in enumerate(by_plane):
                    out[row + plane].store(self.first + half, exact)
                continue
            total = by_plane[0]
            if x_scales and self.scales:
                total = _joined(by_plane) * x_scales.item(row // planes) * self.scales[index]
            results.append(total + self.biases[index] if self.biases else total)
        _write(out[row // planes], self.first, results, epilogue)
        # A strip writes so little of each row that the CPU sees no pattern. So the next strip's part is asked for now.
        per_column = 2 if epilogue == "swiglu" else 1
        out[row // planes].prefetch((self.first + STRIP) // per_column, STRIP // per_column)


def _joined(by_plane: list[Value]) -> Value:
    coarse, *fine = (exact.cast("sitofp", "float") for exact in by_plane)
    return coarse + fine[0] * (1 / FINE) if fine else coarse


def _write(out: Array, first: Value, halves: list[Value], epilogue: Epilogue) -> None:
    if epilogue == "swiglu":
        gate, up = (halves[0].shuffle(range(start, STRIP, 2), halves[1]) for start in (0, 1))
        out.store(first // 2, silu(gate) * up)
        return
    for index, total in enumerate(halves):
        column = first + index * LANES
        match epilogue:
            case "store":
                out.store(column, total)
            case "add":
                out.store(column, out.load(column) + total)
            case "gelu_erf":
                out.store(column, gelu_erf(total))
            case "gelu_tanh":
                out.store(column, gelu_tanh(total))
