"""Arguments that several commands share."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from datetime import datetime

from outbox.core import schema
from outbox.core.parsing import trimmed
from outbox.core.times import read_time


def add_remote(parser: ArgumentParser, name: str = "remote", *, help: str = "the remote's name") -> None:
    parser.add_argument(name, type=trimmed, metavar=name.lstrip("-").upper(), help=help)


def add_reason(parser: ArgumentParser, *, required: bool = False) -> None:
    parser.add_argument("--reason", default="", required=required, metavar="TEXT", help="why, for the audit log")


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", dest="as_json", help="print JSON")


def add_dry_run(parser: ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="say what would be done, and change nothing")


def add_time(parser: ArgumentParser, flag: str, *, help: str, required: bool = False) -> None:
    parser.add_argument(
        flag, type=_time, required=required, metavar="TIME", help=f"{help}, as 2030-01-31T14:00 or with a zone"
    )


def _time(text: str) -> datetime:
    try:
        return read_time(text)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a time like 2030-01-31T14:00") from None


def checked_by(clean: schema.Cleaner) -> Callable[[str], object]:
    """Turn the cleaner of a setting into an argparse type."""

    def read(text: str) -> object:
        try:
            return clean(text)
        except ValueError as error:
            raise ArgumentTypeError(error) from None

    return read


def number(kind: type, low: float, high: float) -> Callable[[str], object]:
    return checked_by(schema.number(kind, low, high))


def word(text: str) -> str:
    """An argparse type that makes `choices` ignore letter case."""
    return trimmed(text).lower()
