"""Reading a remote's own record of its crossings, as JSON Lines or as a spreadsheet saves CSV."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from escrow import wire
from escrow.crossings import Terms
from escrow.errors import InvalidRecord, InvalidTransfer
from escrow.models.offers import BUYIN, CASHOUT
from escrow.values import checked_name, positive_cents
from outbox.core.parsing import lines, trimmed

MAX_BYTES = 16 * 1024 * 1024
SETTLED, REFUSED, OPEN = "settled", "refused", "open"

# The names that each column may have, without letter case or punctuation.
_NAMES = {
    "guid": ("guid",),
    "kind": ("kind",),
    "account": ("matrixuser", "account", "accountname", "user", "player"),
    "amount": ("amount",),
    "state": ("state", "status", "ok", "result", "outcome"),
}
_REQUIRED = ("guid", "kind", "account", "amount")
_STATES = {
    **dict.fromkeys(("settled", "funded", "ok", "true", "yes", "1"), SETTLED),
    **dict.fromkeys(
        ("refused", "rejected", "declined", "cancelled", "canceled", "expired", "false", "no", "0"), REFUSED
    ),
    **dict.fromkeys(("pending", "requested", "claimed"), OPEN),
}
# How far down the row of column names may be.
_TITLE_ROWS = 20
# Digits, perhaps in groups of three, and perhaps a decimal mark that is not the groups' separator.
_NUMBER = re.compile(r"\+?([0-9]+|[1-9][0-9]{0,2}([.,'\u2019\s])[0-9]{3}(?:\2[0-9]{3})*)(?:(?!\2)[.,]([0-9]+))?")


@dataclass(frozen=True)
class Line:
    number: int
    guid: str
    # None if the file does not say, and it is then taken as settled.
    state: str | None
    # Only for one that is settled. A refused one may well have no valid terms.
    terms: Terms | None


def read(text: str) -> list[Line]:
    """Each crossing once, in the file's order. Raises InvalidRecord, with the line and the cause."""
    found: dict[str, Line] = {}
    for number, row in _json_rows(text) if trimmed(text).startswith("{") else _csv_rows(text):
        try:
            line = _line(number, row)
        except InvalidTransfer as error:
            raise InvalidRecord(f"Line {number}: {error}") from None
        first = found.setdefault(line.guid, line)
        if (first.state, first.terms) != (line.state, line.terms):
            raise InvalidRecord(f"Lines {first.number} and {number} say different things of the guid {line.guid!r}.")
    if not found:
        raise InvalidRecord("The file lists no crossings.")
    stateless = [line for line in found.values() if line.state is None]
    if 0 < len(stateless) < len(found):
        raise InvalidRecord(f"Line {stateless[0].number} has no state, though other lines do.")
    return list(found.values())


def _word(value: object) -> str:
    """Without letter case or punctuation. A number keeps its minus sign."""
    return re.sub(r"[\s_]|-(?![0-9])", "", trimmed(str(value)).lower())


def _columns(number: int, names: Iterable[str]) -> dict[str, int]:
    """Where each column is. Those that are not ours are ignored."""
    words, found = [_word(name) for name in names], {}
    for column, spellings in _NAMES.items():
        places = [place for place, word in enumerate(words) if word in spellings]
        if len(places) > 1:
            both = " and ".join(repr(words[place]) for place in places[:2])
            raise InvalidRecord(f"Line {number}: both {both} could be the {column}. Remove or rename one.")
        if places:
            found[column] = places[0]
    if missing := [column for column in _REQUIRED if column not in found]:
        raise InvalidRecord(f"Line {number} has no column named {missing[0]}. It needs {', '.join(_REQUIRED)}.")
    return found


def _pick(number: int, columns: dict[str, int], names: list[str], values: list[Any]) -> dict[str, Any]:
    """A line's values by column. With no state it counts as settled, so no other column may say that it is not."""
    if "state" not in columns:
        for place, (name, value) in enumerate(zip(names, values, strict=False)):
            # A zero is more likely a fee or a count.
            if place not in columns.values() and (word := _word(value)) != "0" and _STATES.get(word) in {REFUSED, OPEN}:
                raise InvalidRecord(
                    f"Line {number}: The column {name!r:.80} says {value!r:.80}. "
                    "Name it state if it says whether a crossing is settled, or else remove it."
                )
    return {column: values[place] for column, place in columns.items()}


def _json_rows(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(lines(text), 1):
        if not line:
            continue
        members = None
        with contextlib.suppress(ValueError, RecursionError):
            members = wire.loads(line)
        if not isinstance(members, dict):
            raise InvalidRecord(f"Line {number} is not a whole JSON object. JSON Lines has one on each line.")
        yield number, _pick(number, _columns(number, members), list(members), list(members.values()))


def _csv_rows(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    source = io.StringIO(text, newline="")
    start, separator, names = _heading(source)
    columns = _columns(start, names)
    reader = csv.reader(source, delimiter=separator, skipinitialspace=True)
    try:
        for cells in ([trimmed(cell) for cell in row] for row in reader):
            number = start + reader.line_num
            if not any(cells) or cells == names:
                continue
            if any(cells[len(names) :]) or len(cells) <= max(columns.values()):
                raise InvalidRecord(f"Line {number} has {len(cells)} values, but there are {len(names)} columns.")
            if any(re.search("[\r\n]", cell) and separator in cell for cell in cells):
                raise InvalidRecord(f"Line {number} ends a value of several lines. Is a quotation mark unclosed?")
            # An export puts an apostrophe before what a spreadsheet would take for a formula, such as @ada.
            yield number, _pick(number, columns, names, [re.sub(r"^'(?=[=+@-])", "", cell) for cell in cells])
    except csv.Error as error:
        raise InvalidRecord(f"Line {start + reader.line_num} is not CSV: {error}.") from None


def _heading(source: Iterable[str]) -> tuple[int, str, list[str]]:
    """Read up to the row of column names, and return its line's number, its separator and the names."""
    for number, line in enumerate(itertools.islice(source, _TITLE_ROWS), 1):
        for separator in ",;\t|":
            with contextlib.suppress(csv.Error):
                names = [trimmed(name) for name in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
                if len(names) > 1 and "guid" in map(_word, names):
                    return number, separator, names
    raise InvalidRecord(
        f"The file must be JSON Lines, or CSV with the columns {', '.join(_REQUIRED)} and state. "
        f"None of its first {_TITLE_ROWS} lines names a column guid."
    )


def _line(number: int, row: dict[str, Any]) -> Line:
    guid = checked_name(row["guid"], "guid")
    if re.fullmatch(r"[0-9]([.,][0-9]+)?E\+[0-9]+", guid):
        raise InvalidTransfer(f"A spreadsheet has rounded the guid to {guid}. Export that column as text.")
    state = _STATES.get(_word(row["state"])) if "state" in row else None
    if state is None and "state" in row:
        raise InvalidTransfer(f"The state must be settled, refused or pending, not {row['state']!r:.80}.")
    if state in {REFUSED, OPEN}:
        return Line(number, guid, state, None)
    if (kind := _word(row["kind"])) not in {BUYIN, CASHOUT}:
        raise InvalidTransfer(f"The kind must be buyin or cashout, not {row['kind']!r:.80}.")
    amount = row["amount"]
    if (cents := positive_cents(_amount(amount) if isinstance(amount, str) else amount)) % 100:
        raise InvalidTransfer(f"The amount of a crossing is in whole units, and {amount} is not.")
    return Line(number, guid, state, Terms(checked_name(row["account"], "account"), kind, cents))


def _amount(text: str) -> Decimal:
    if re.fullmatch(r"\+?[1-9][0-9]{0,2}[.,][0-9]{3}", text):
        raise InvalidTransfer(f"The amount {text} has two readings. Write it with no separator of thousands.")
    if not (found := _NUMBER.fullmatch(text)):
        raise InvalidTransfer(f"The amount must be a number above zero, such as 1250 or 1.250,00, not {text!r:.80}.")
    return Decimal(f"{re.sub('[^0-9]', '', found[1])}.{found[3] or 0}")
