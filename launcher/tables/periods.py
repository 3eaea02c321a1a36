"""The text of pandas' periods, such as 2026-03 or 2026Q1. Parquet holds each as a count of periods since 1970."""

import re
from types import MappingProxyType

import numpy as np

WEEKDAYS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")
FIRST_SUNDAY = np.datetime64("1970-01-04")  # Week 1 ends on this day, or on one of the next six.
# pandas has two spellings for most frequencies, from before and after its version 2.2. The values are NumPy's units.
UNITS = MappingProxyType(
    {"Y": "Y", "M": "M", "D": "D", "h": "h", "min": "m", "s": "s", "ms": "ms", "us": "us", "ns": "ns"}
    | {"A": "Y", "H": "h", "T": "m", "S": "s", "L": "ms", "U": "us", "N": "ns"}
)


def period_text(count: int, frequency: str) -> str:
    """Spell the period as pandas does in a CSV file. A frequency is such as M, 2h, Q-DEC or W-SUN."""
    name, _, last_part = re.sub(r"^\d+", "", frequency).partition("-")
    match name:
        case "Q":
            return f"{1970 + count // 4}Q{count % 4 + 1}"
        case "W":
            last_day = FIRST_SUNDAY + 7 * (count - 1) + WEEKDAYS.index(last_part)
            return f"{last_day - 6}/{last_day}"
        case "B":
            return str(np.busday_offset(np.datetime64("1970-01-01"), count))
        case _ if name in UNITS:
            moment = np.array(count, f"datetime64[{UNITS[name]}]")
            return str(moment).replace("T", " ") + ":00" * (UNITS[name] == "h")
    raise ValueError(f"a column of periods has the unknown frequency {frequency!r}")
