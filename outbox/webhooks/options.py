"""This app's key in the `OUTBOX` setting."""

from dataclasses import dataclass
from typing import Annotated

from outbox.core.schema import Schema, number, setting


@dataclass(frozen=True, kw_only=True)
class Options(Schema):
    partial = True

    # The limit is for each tenant.
    max_endpoints: Annotated[int, number(int, 1, 10_000)] = 20


options, read = setting("OUTBOX", Options)
