"""Declarative validation of settings. The standalone site imports this while Django's settings load."""

import contextlib
import difflib
import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, fields
from types import NoneType
from typing import Any, ClassVar, TypeVar, get_args

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.utils.module_loading import import_string
from django.views.decorators.debug import sensitive_variables

from outbox.core.english import gettext_noop
from outbox.core.parsing import trimmed

DAY = 86_400

# A cleaner returns the value to use, or raises ValueError with the text that follows the key's name ("must be ...").
Cleaner = Callable[[Any], Any]
KeyPath = tuple[object, ...]
S = TypeVar("S", bound="Schema")

# The standalone site lists here the environment variable that sets each key.
variable_names: dict[KeyPath, str] = {}


@dataclass(frozen=True, kw_only=True)
class Schema:
    """Subclasses are dataclasses with a field for each key: `name: Annotated[type, cleaner] = default`.

    The key is the field's name in upper case. An empty value means the default, and so does None unless the type
    allows None.
    """

    # Keys that are accepted, but read elsewhere.
    other_keys: ClassVar[tuple[str, ...]] = ()
    # True if these are only some of a setting's keys, and another schema reports the unknown ones.
    partial: ClassVar[bool] = False
    # With the prefix "retry_" here, the field `retry_cap` is read from the nested key ["RETRY"]["CAP"].
    groups: ClassVar[tuple[str, ...]] = ()
    # Fields whose surrounding white space is passed to the cleaner.
    untrimmed: ClassVar[Collection[str]] = ()

    def conflicts(self) -> Iterable[tuple[str, str]]:
        """Check the fields against each other, once all are valid. Yield a field's name and its problem."""
        return ()


@dataclass(frozen=True)
class DictOf:
    """Takes the place of a cleaner for a dict of named entries. Invalid entries are reported and left out."""

    name: Cleaner
    schema: type[Schema]

    def load(self, given: object, path: KeyPath, problems: list[str]) -> dict[str, Schema]:
        entries = {}
        for name, value in _section(given, None, path, problems).items():
            try:
                self.name(name)
            except ValueError as error:
                problems.append(f"A name in {setting_name(*path)} {error}.")
                continue
            entry, its_problems = load(self.schema, value, (*path, name))
            problems += its_problems
            if not its_problems:
                entries[name] = entry
        return entries


def setting(name: str, schema: type[S]) -> tuple[Callable[[], S], Callable[[], tuple[S, list[str]]]]:
    """Return two functions for a Django setting: `options` is cached and raises, and `read` lists the problems."""

    def read() -> tuple[S, list[str]]:
        return load(schema, getattr(settings, name, {}), (name,))

    @functools.cache
    def options() -> S:
        values, problems = read()
        if problems:
            raise ImproperlyConfigured(problems[0])
        return values

    def forget(**changed: Any) -> None:
        if changed["setting"] == name:
            options.cache_clear()

    setting_changed.connect(forget, weak=False)
    return options, read


@sensitive_variables()
def load(schema: type[S], given: object, path: KeyPath = ()) -> tuple[S, list[str]]:
    """Validate a dict of settings. Return the values, with defaults for invalid ones, and a sentence per problem."""
    problems: list[str] = []
    paths = {name: name.upper().split("_", 1 if name.startswith(schema.groups) else 0) for name in cleaners(schema)}
    known = {keys[0] for keys in paths.values()}.union(schema.other_keys)
    top = _section(given, known, path, [] if schema.partial else problems)
    if not isinstance(given, Mapping):
        return schema(), problems
    values = {name: top.get(keys[0], "") for name, keys in paths.items()}
    for prefix in schema.groups:
        group = prefix.upper().removesuffix("_")
        members = {keys[1]: name for name, keys in paths.items() if keys[0] == group}
        nested = _section(top.get(group) or {}, members, (*path, group), problems)
        values |= {name: nested.get(key, "") for key, name in members.items()}
    for name, cleaner in cleaners(schema).items():
        if isinstance(cleaner, DictOf):
            values[name] = cleaner.load(values[name] or {}, (*path, *paths[name]), problems)
    result, errors = build(schema, values)
    for name, error in errors:
        subject = setting_name(*path, *paths[name])
        problems.append(f"{subject}: {error}" if error[:1].isupper() else f"{subject} {error}.")
    return result, problems


@sensitive_variables()
def build(schema: type[S], values: Mapping[str, Any]) -> tuple[S, list[tuple[str, str]]]:
    """Validate values that are given by field name. Return the result, and each invalid field with its problem."""
    cleaned: dict[str, Any] = {}
    errors = []
    for field in fields(schema):
        kind, cleaner = get_args(field.type)
        value = values.get(field.name, "")
        if isinstance(value, str) and field.name not in schema.untrimmed:
            value = trimmed(value)
        if isinstance(cleaner, DictOf) or (value is None and NoneType in get_args(kind)):
            cleaned[field.name] = value
        elif value is not None and value != "":
            try:
                cleaned[field.name] = cleaner(value)
            except ValueError as error:
                errors.append((field.name, str(error)))
    result = schema(**cleaned)
    return result, errors or list(result.conflicts())


def cleaners(schema: type[Schema]) -> dict[str, Cleaner]:
    return {field.name: get_args(field.type)[1] for field in fields(schema)}


def setting_name(*path: object) -> str:
    """Name a key as the user sets it: OUTBOX['NODE'] in a project, and WAYBILL_NODE in the standalone site."""
    length = next((length for length in range(len(path), 0, -1) if path[:length] in variable_names), 1)
    return f"{variable_names.get(path[:length], path[0])}" + "".join(f"[{key!r}]" for key in path[length:])


def unknown_key(path: KeyPath, known: Collection[str]) -> str:
    close = difflib.get_close_matches(str(path[-1]).upper(), known, n=1)
    fix = f"Did you mean {close[0]!r}?" if close else f"Choose from {', '.join(sorted(known))}."
    return f"{setting_name(*path)} is not a setting. {fix}"


def _section(given: object, known: Collection[str] | None, path: KeyPath, problems: list[str]) -> Mapping[Any, Any]:
    if not isinstance(given, Mapping):
        problems.append(f"{setting_name(*path)} must be a dict, not {type(given).__name__}.")
        return {}
    if known is not None:
        problems += [unknown_key((*path, key), known) for key in given if key not in known]
    return given


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"must be text, not {type(value).__name__}")
    return value


def number(kind: type, low: float, high: float) -> Cleaner:
    """Accept a number in a range. It may be text, as it is in the environment and on the command line."""

    def clean(value: Any) -> Any:
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if not isinstance(value, bool) and low <= float(value) == kind(float(value)) <= high:
                return kind(float(value))
        said = {"low": f"{low:,}", "high": f"{high:,}", "value": repr(value)}
        if kind is int:
            raise ValueError(
                gettext_noop("{subject} must be a whole number from {low} to {high}, not {value}.", **said)
            )
        raise ValueError(gettext_noop("{subject} must be a number from {low} to {high}, not {value}.", **said))

    return clean


def class_with(method: str) -> Cleaner:
    """Accept the dotted path of a class that has this method."""

    def clean(value: Any) -> type:
        try:
            found = import_string(text(value))
        except (ImportError, TypeError, ValueError) as error:
            raise ValueError(f"must be the dotted path of a class: {error}") from None
        if not (isinstance(found, type) and callable(getattr(found, method, None))):
            raise ValueError(f"must name a class with the method `{method}`, and {value!r} is not one")
        return found

    return clean
