"""Parquet files, which are read and written a batch of rows at a time."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from types import MappingProxyType
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from .cells import cell_text
from .periods import period_text
from .table import Column, Row, Table, TableError, unique_names

READ_ROWS = 1024
GROUP_ROWS = 16_384
BUFFER_BYTES = 2**20  # Without a buffer, Arrow reads a whole row group at once, which may be the whole file.
PERIOD = "pandas.period"
TYPES = MappingProxyType({str: pa.string(), float: pa.float64(), int: pa.int64(), bool: pa.bool_()})


@dataclass(frozen=True)
class _Ticks:
    """A period, or a time in nanoseconds. Python has no type for either, and Parquet holds each as an integer."""

    text: str
    ticks: int

    def __str__(self) -> str:
        return self.text


def read(path: Path) -> Table:
    def rows() -> Iterator[Row]:
        numbers = count(1)
        with _opened(path) as file:
            for batch in file.iter_batches(READ_ROWS, use_threads=False):
                for values in zip(*map(_values, batch.columns, batch.schema), strict=True):
                    yield Row(next(numbers), values)

    with _opened(path) as file:
        schema = file.schema_arrow
    layout = list(map(Column, unique_names(schema.names), schema, schema.names))
    pandas_indexes = frozenset(name for name in schema.names if name.startswith("__index_level_"))
    return Table(path, layout, rows, sum(1 for _ in rows()), pandas_indexes)


def write(path: Path, columns: Sequence[Column], rows: Iterable[Sequence[Any]]) -> None:
    schema = pa.schema(map(_field, columns))
    remaining = iter(rows)
    with pq.ParquetWriter(path, schema) as writer:
        while group := list(islice(remaining, GROUP_ROWS)):
            arrays = list(map(_array, zip(*group, strict=True), columns, schema.types))
            writer.write_batch(pa.record_batch(arrays, schema=schema))


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, buffer_size=BUFFER_BYTES, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise TableError(f"{path} cannot be read as Parquet: {error}") from error


def _values(array: pa.Array, field: pa.Field) -> list[Any]:
    if frequency := _period_frequency(field):
        counts = array.cast(pa.int64()).to_pylist()
        return [None if ticks is None else _Ticks(period_text(ticks, frequency), ticks) for ticks in counts]
    if pa.types.is_float32(array.type):  # As a double, its 0.1 would be written 0.10000000149011612.
        array = array.cast(pa.string()).cast(pa.float64())
    if getattr(array.type, "unit", None) != "ns":
        return list(array.to_pylist())
    if pa.types.is_timestamp(array.type):
        coarse = pa.timestamp("us", array.type.tz)
    else:
        coarse = pa.duration("us") if pa.types.is_duration(array.type) else pa.time64("us")
    values = list(array.cast(coarse, safe=False).to_pylist())
    for place, ticks in enumerate(array.cast(pa.int64()).to_pylist()):
        if ticks and ticks % 1000:
            values[place] = _Ticks(array[place].cast(pa.string()).as_py(), ticks)
    return values


def _period_frequency(field: pa.Field) -> str | None:
    """Arrow leaves a period's description in the metadata, unless pandas has registered the type in this process."""
    if getattr(field.type, "extension_name", None) == PERIOD:
        return str(field.type.freq)
    metadata = field.metadata or {}
    if metadata.get(b"ARROW:extension:name") == PERIOD.encode():
        return str(json.loads(metadata[b"ARROW:extension:metadata"])["freq"])
    return None


def _field(column: Column) -> pa.Field:
    if isinstance(column.kind, type):
        return pa.field(column.name, TYPES[column.kind])
    return column.kind.with_name(column.name).with_nullable(True)


def _array(values: Sequence[Any], column: Column, stored: pa.DataType) -> pa.Array:
    if column.kind is str:
        return pa.array([None if value is None else cell_text(value) for value in values], stored)
    return pa.array([value.ticks if isinstance(value, _Ticks) else value for value in values], stored)
