"""Usage as people and programs read it: grouped, with its cost, as JSON or CSV."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import msgspec

from ...routing.protocol.prices import as_money
from .usage import COUNTS, Usage

GROUPS = ("day", "tenant", "key", "model")
USUAL_GROUPS = ("day", "tenant", "model")
SHOWN_COUNTS = COUNTS[:6]
_RARE = ("estimated_requests", "audio_seconds")
_MONTH = re.compile(r"\d{4}-(0[1-9]|1[0-2])", re.ASCII)
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")
# A spreadsheet may split a line at these too, and would run what follows.
_INNER_FORMULA = re.compile(r"(?<=[;\t\r\n])(?=\s*[=+\-@])")

Row = dict[str, Any]


def parse_groups(text: str) -> tuple[str, ...]:
    """Raises ValueError, with a message for the user. So does `parse_month`."""
    asked = {word.strip().lower() for word in text.split(",")}
    if not asked.issubset(GROUPS):
        raise ValueError("give some of tenant, key, model and day, with commas between them")
    return tuple(name for name in GROUPS if name in asked)


def parse_month(text: str) -> str:
    if not _MONTH.fullmatch(text):
        raise ValueError("give a month as YYYY-MM")
    return text


def grouped(days: Mapping[str, Sequence[Usage]], by: Sequence[str]) -> list[Row]:
    sums: dict[tuple[str, ...], Usage] = {}
    for day, rows in days.items():
        for one in rows:
            names = tuple(day if name == "day" else getattr(one, name) for name in by)
            sums.setdefault(names, Usage("", "")).add(one)
    return [_row(dict(zip(by, names, strict=True)), sums[names]) for names in sorted(sums)]


def _row(names: Row, one: Usage) -> Row:
    counts = {name: n for name in SHOWN_COUNTS if (n := getattr(one, name)) or name not in _RARE}
    return names | counts | {"cost": as_money(one.cost) if one.priced_requests else None}


def as_json(document: object) -> bytes:
    """A cost is written with all its digits, and never passes through a float."""
    return msgspec.json.Encoder(decimal_format="number").encode(document)


def as_csv(rows: Sequence[Row], by: Sequence[str]) -> str:
    writer = csv.writer(text := io.StringIO())
    writer.writerow([*by, *SHOWN_COUNTS, "cost"])
    for row in rows:
        counts = (row.get(name, 0) for name in SHOWN_COUNTS)
        writer.writerow([*(_as_text(row[name]) for name in by), *counts, cost_text(row["cost"])])
    return text.getvalue()


def cost_text(cost: Decimal | None) -> str:
    return "" if cost is None else f"{cost:f}"


def _as_text(name: str) -> str:
    """A spreadsheet takes a cell that begins with an apostrophe for text."""
    return "'" * bool(_FORMULA.match(name)) + _INNER_FORMULA.sub("'", name)
