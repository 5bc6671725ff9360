"""The types of event that the application publishes, and the patterns with which endpoints choose among them."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from typing import TYPE_CHECKING, Any

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable

from outbox.core.english import gettext_noop
from outbox.core.parsing import words
from outbox.errors import InvalidMessage
from outbox.messages import payloads
from outbox.webhooks.errors import InvalidEndpoint, InvalidEvent, UnknownEvent
from outbox.webhooks.models import MAX_TYPE_LENGTH

if TYPE_CHECKING:
    from django_stubs_ext import StrOrPromise

EVERYTHING = "*"
# The type of a test that names no other.
TEST = "webhook.test"
MAX_PATTERNS = 500


@dataclass(frozen=True, kw_only=True)
class EventType:
    name: str
    description: "StrOrPromise" = ""
    schema: Mapping[str, Any] | None = None
    example: Any = None

    @cached_property
    def _validator(self) -> Any:
        schema = dict(self.schema or {})
        kind = validator_for(schema, default=Draft202012Validator)
        kind.check_schema(schema)
        # With a registry of its own, it never fetches a $ref from the network.
        return kind(schema, registry=Registry())

    def check(self, data: object, what: str = "data") -> None:
        """Check data that has been read from JSON against the schema."""
        try:
            error = best_match(self._validator.iter_errors(data))
        except Unresolvable as missing:
            raise InvalidEvent(f"The schema of {self.name} refers to {missing.ref!r}, which is not in it.") from None
        if error:
            where = error.json_path.replace("$", "data", 1)
            raise InvalidEvent(f"The {what} of {self.name} does not fit its schema at {where}: {error.message:.200}.")


registry: dict[str, EventType] = {}


def register_event(
    name: str, *, description: "StrOrPromise" = "", schema: Mapping[str, Any] | None = None, example: object = None
) -> None:
    """Add a type to the catalogue. `schema` is a JSON Schema that its data must fit. `example` is such data."""
    if not isinstance(name, str) or len(name) > MAX_TYPE_LENGTH or not re.fullmatch(r"[\w-]+(\.[\w-]+)*", name, re.A):
        rule = f"up to {MAX_TYPE_LENGTH} letters, digits, '_' or '-', in parts joined by '.'"
        raise InvalidEvent(f"The name of an event must be {rule}, not {name!r:.120}.")
    if not (schema is None or isinstance(schema, Mapping)):
        raise InvalidEvent(f"The schema of {name} must be a dict, not {type(schema).__name__}.")
    try:
        kind = EventType(name=name, description=description, schema=schema, example=json.loads(_json(example)))
        _ = kind._validator
    except InvalidMessage as error:
        raise InvalidEvent(f"The example of {name} is not valid. {error}") from None
    except SchemaError as error:
        raise InvalidEvent(f"The schema of {name} is not a JSON Schema: {error.message:.200}.") from None
    if example is not None:
        kind.check(kind.example, "example")
    if registry.setdefault(name, kind) != kind:
        raise InvalidEvent(f"The event {name} is already registered, with another description, schema or example.")


def _json(value: object) -> bytes:
    # In a list, because bytes alone would be taken for JSON that is already encoded.
    return payloads.freeze([value])[1:-1]


def event_types() -> list[EventType]:
    """The catalogue, by name."""
    return [registry[name] for name in sorted(registry)]


def get(name: object) -> EventType:
    if isinstance(name, str) and name in registry:
        return registry[name]
    hint = _suggestion(str(name)) or " Call register_event() when your app loads."
    raise UnknownEvent(f"There is no event named {name!r:.120}.{hint}")


def _suggestion(name: str) -> str:
    return "".join(f" Did you mean {close!r}?" for close in get_close_matches(name[:MAX_TYPE_LENGTH], registry, n=1))


def patterns_for(name: str) -> set[str]:
    """Every way to subscribe to a type: for `a.b.c`, that name, `a.b.*`, `a.*` and `*`."""
    return {name, EVERYTHING, *(f"{name[: dot.end()]}*" for dot in re.finditer(r"\.", name))}


def clean_patterns(given: object, *, kept: Iterable[str] = ()) -> list[str]:
    """Check a subscription. Those that are `kept` are accepted even if their types have left the catalogue."""
    entries: list[Any] = list(given) if isinstance(given, list | tuple | set | frozenset) else [given]
    if not all(isinstance(entry, str) for entry in entries):
        raise InvalidEndpoint(
            "events", gettext_noop("{subject} must be a list of names or patterns, such as 'invoice.*'.")
        )
    patterns = sorted({word for entry in entries for word in words(entry)})
    if not 0 < len(patterns) <= MAX_PATTERNS:
        raise InvalidEndpoint(
            "events",
            gettext_noop(
                "{subject} must hold from 1 to {limit} names or patterns; '*' is every event.", limit=MAX_PATTERNS
            ),
        )
    known = {EVERYTHING, *kept}.union(*map(patterns_for, registry))
    for pattern in patterns:
        if pattern not in known:
            text = gettext_noop("{subject} has {pattern}, which matches no event.")
            if closest := _suggestion(pattern).removeprefix(" Did you mean ").rstrip("?"):
                text = gettext_noop("{subject} has {pattern}, which matches no event; the closest is {name}.")
            raise InvalidEndpoint("events", text.format(pattern=f"{pattern!r:.120}", name=closest))
    return patterns
