"""Text that is stored, logged or raised in English, and translated when a page shows it.

Mark such text with this module's `gettext_noop`, and show it with `translated`. A row keeps only the English, so
`translated` finds the message by matching the text against the catalogue's messages that have `{placeholders}`.
"""

import re
from functools import lru_cache
from typing import Any

from django.conf import settings
from django.utils import formats, translation
from django.utils.text import capfirst
from django.utils.timesince import TIME_STRINGS
from django.utils.translation import trans_real

_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_ENDS_IN_A_NAME = re.compile(r"\{(?!error|why)\w+\}\.?$")
# These placeholders hold text of ours, which is translated in turn. The others hold names and numbers.
_NESTED = {"action", "error", "state", "step", "subject", "what", "why", "work"}
# What a placeholder matches. Any other matches text that does not run on into the next sentence or clause.
_VALUES = {"count": "[0-9][0-9,]{0,25}", "error": ".+?", "why": ".+?"}
_MAX_DEPTH = 8


def gettext_noop(message: str, /, **values: object) -> str:
    """The message in English, with its placeholders filled. `makemessages` finds it by this function's name.

    A validator does not know what its value is called. It marks "{subject} must be text.", and gets "must be text".
    """
    if message.startswith("{subject} ") and "subject" not in values:
        message = message.removeprefix("{subject} ").removesuffix(".")
    return message.format(**values) if values else message


def in_english() -> translation.override:
    """For code that writes lazy labels, or the words of a page, into a row or to a terminal."""
    return translation.override("en")


def catalogue() -> Any:
    """The active language's own translations, without those of the language that it falls back to."""
    language = settings.USE_I18N and translation.get_language()
    # Django has no public way to list them. Its JavaScriptCatalog reads this attribute too.
    return vars(trans_real.translation(language))["_catalog"] if language else None


def translated(text: object, depth: int = _MAX_DEPTH) -> str:
    """Stored text or an error in the active language. What is not ours, such as a remote's words, stays as it is."""
    english = str(text)
    if not english or not depth or (messages := catalogue()) is None:
        return english
    if "\n" in english:
        return "\n".join(translated(line, depth) for line in english.split("\n"))
    # Quoted in a sentence, a text may have lost or gained its full stop, or lost its capital.
    bare = english.removesuffix(".")
    for message in (english, bare, f"{bare}.", capfirst(bare)):
        if message and messages.get(message):
            return _ending_like(english, message, messages[message])
    for message, pattern in _patterns(messages):
        if found := pattern.fullmatch(bare):
            return _ending_like(english, message, _filled(messages[message], found.groupdict(), depth - 1))
    first, stop, rest = english.partition(". ")
    return f"{translated(f'{first}.', depth - 1)} {translated(rest, depth - 1)}" if stop else english


def _ending_like(english: str, message: str, text: str) -> str:
    if english.endswith(".") == message.endswith("."):
        return text
    return f"{text}." if english.endswith(".") else text.rstrip(".。")


def _filled(text: str, values: dict[str, str], depth: int) -> str:
    return _PLACEHOLDER.sub(lambda each: _value(each[1], values.get(each[1], each[0]), depth), text)


def _value(name: str, value: str, depth: int) -> str:
    if name == "count" and value[0].isdigit():
        return formats.number_format(int(value.replace(",", "")), use_l10n=True, force_grouping=True)
    if name == "age":
        units = rf"([0-9]{{1,9}})\s({'|'.join(TIME_STRINGS)})s?"
        return re.sub(units, lambda each: TIME_STRINGS[each[2]] % {"num": int(each[1])}, value)
    # A row's name is most often a user's key, but a few rows are named by a sentence of ours.
    return translated(value, depth) if name in _NESTED or (name == "row" and " " in value) else value


@lru_cache(maxsize=32)
def _patterns(messages: Any) -> list[tuple[str, re.Pattern[str]]]:
    """A sentence comes before its subject, and otherwise those with the most words of their own come first."""
    keys = [key for key in set(messages.keys()) if isinstance(key, str)]
    usable = [key for key in keys if (names := _PLACEHOLDER.findall(key)) and _are_group_names(names)]
    usable.sort(key=lambda key: (bool(_ENDS_IN_A_NAME.search(key)), -len(_PLACEHOLDER.sub("", key)), key))
    return [(key, _pattern(key)) for key in usable]


def _are_group_names(names: list[str]) -> bool:
    """The catalogue has other apps' messages too."""
    return len(set(names)) == len(names) and all(map(str.isidentifier, names))


def _pattern(message: str) -> re.Pattern[str]:
    start, *rest = _PLACEHOLDER.split(message.removesuffix("."))
    parts = [re.escape(start)]
    for place in range(0, len(rest), 2):
        name, words = rest[place : place + 2]
        value = _VALUES.get(name, r"(?:(?![.:] ).)+?")
        # Atomic, so that the time is linear whatever a remote has written.
        parts.append(f"(?>(?P<{name}>{value}){re.escape(words)}{'$' * (place + 2 == len(rest))})")
    return re.compile("".join(parts))
