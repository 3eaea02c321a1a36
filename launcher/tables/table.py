"""A table in any format: its columns, and rows that are read afresh for each pass over them."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from oneread.errors import StartupError

from .cells import LARGEST_EXACT, cell_text

SHOWN_COLUMNS = 30


class TableError(StartupError):
    """A table or a questions file cannot be read or written. The message names the file and the remedy."""


class Column(NamedTuple):
    name: str  # It is unique in its table, and never blank.
    kind: Any = str  # Parquet stores the column as this: str, float, int, bool, or the input's Arrow field.
    heading: str | None = None  # The input's own text for it, which a format that allows blanks and repeats keeps.

    @property
    def title(self) -> str:
        return self.name if self.heading is None else self.heading


class Row(NamedTuple):
    number: int  # the row's place in its file, counted from 1
    values: Sequence[Any]  # one for each column, of the type that the file gives it
    problem: str | None = None  # why its cells cannot be trusted

    @property
    def cells(self) -> list[str]:
        return list(map(cell_text, self.values))


@dataclass(frozen=True)
class Table:
    """Opening a table reads it all once, so that a fault anywhere in it shows before a model loads."""

    path: Path
    layout: Sequence[Column]
    rows: Callable[[], Iterator[Row]]
    length: int
    incidental: frozenset[str] = frozenset()  # These columns are kept, but are no part of the default state.
    is_for_spreadsheets: bool = False  # It is a workbook, or text in an encoding that only spreadsheets write.

    def __len__(self) -> int:
        return self.length

    @property
    def columns(self) -> list[str]:
        return [column.name for column in self.layout]

    @property
    def folder(self) -> Path:
        """The paths in its cells start here."""
        return self.path if self.path.is_dir() else self.path.parent

    def column(self, name: str, flag: str) -> int:
        """The index of the column that a flag names. Case matters only where it tells two columns apart."""
        columns = self.columns
        if name in columns:
            return columns.index(name)
        alike = [index for index, column in enumerate(columns) if _folded(column) == _folded(name)]
        if len(alike) == 1:
            return alike[0]
        shown = ", ".join(f"{column!r:.60}" for column in columns[:SHOWN_COLUMNS])
        raise TableError(
            f"{flag} names {name!r}, and {self.path} has no such column. It has {shown}"
            f"{' and more' if len(columns) > SHOWN_COLUMNS else ''}. If those are not its header, pass --header-row."
        )


def unique_names(wanted: Sequence[str], taken: Iterable[str] = ()) -> list[str]:
    """Name a blank by its place, as column_3, and a repeat by its count, as note_2."""
    used = set(taken)
    reserved = {name.strip() for name in wanted}
    names = []
    for place, text in enumerate(wanted, 1):
        stem = text.strip() or f"column_{place}"
        name = stem
        count = 1
        while name in used or (name in reserved and name != text.strip()):
            count += 1
            name = f"{stem}_{count}"
        used.add(name)
        names.append(name)
    return names


def common_kind(kind: type | None, value: Any) -> type | None:
    """The kind of a column that so far has `kind`, once it also holds `value`. None means that it is empty."""
    if value is None or kind is str:
        return kind
    own = type(value)
    if own not in (bool, int, float) or (own is int and abs(value) >= LARGEST_EXACT):
        return str
    if kind in (None, own):
        return own
    return float if {kind, own} == {int, float} else str


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()
