"""`.env`, as people write it.

django-environ's own reader passes over a line with stray spaces, so the site would run on the wrong database.
"""

import json
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from django.core.exceptions import ImproperlyConfigured

from outbox import cleaning

_ASSIGNMENT = re.compile(r"(?:export\s+)?([A-Za-z0-9_]+)\s*=(.*)")
_QUOTED = re.compile(r"""('[^']*'|"(?:[^"\\]|\\.)*")\s*(?:#.*)?""")
_COMMENT = re.compile(r"\s#.*")
_REFERENCE = re.compile(r"\$\{\w+|^\$[A-Z_]+(/|$)")


def read(path: Path, *, ours: Collection[str]) -> dict[str, str]:
    """Its variables. As in a shell, the last value of each stands. No error repeats a value, which may be a secret."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ImproperlyConfigured(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        text = "\0"
    # PowerShell's >> adds UTF-16 to a file in UTF-8.
    if "\0" in text:
        raise ImproperlyConfigured(f"{path} is not Unicode text in one encoding. Save it as UTF-8.")
    variables = {}
    lines = enumerate(cleaning.lines(text), start=1)
    for number, line in lines:
        try:
            if assignment := _ASSIGNMENT.fullmatch(line):
                name, written = assignment.groups()
                variables[name] = _value(name, written, (line for _, line in lines), is_ours=name in ours)
                os.fsencode(variables[name])
            elif line and not line.startswith("#"):
                raise ValueError("expected NAME=value. JSON that takes several lines goes in single quotes")
        except UnicodeError:
            cause = "this locale cannot hold one of its characters. Use a UTF-8 one, or set PYTHONUTF8=1"
            raise ImproperlyConfigured(f"{path}, line {number}: {cause}.") from None
        except ValueError as error:
            raise ImproperlyConfigured(f"{path}, line {number}: {error}.") from None
    return variables


def _value(name: str, written: str, following: Iterator[str], *, is_ours: bool) -> str:
    parts = [written.strip()]
    if parts[0].startswith("'{") and parts[0].count("'") == 1:
        for line in following:
            parts.append(line)
            if "'" in line:
                break
    whole = " ".join(parts)
    if whole.startswith(tuple("\u2018\u201c\u201e")):
        raise ValueError(f"{name} is in curly quotes. Use straight ones")
    if not whole.startswith(("'", '"')):
        value = _COMMENT.sub("", written).strip()
    elif not (quoted := _QUOTED.fullmatch(whole)):
        raise ValueError(f"the quotes of {name} do not match. JSON goes in single quotes, or none")
    elif whole[0] == "'":
        return quoted[1][1:-1]
    else:
        # A backslash escapes a quote or a backslash, and otherwise stands for itself.
        value = re.sub(r'\\(["\\])', r"\1", quoted[1][1:-1])
    if is_ours and _REFERENCE.search(value):
        raise ValueError(f"{name} names another variable, which is not filled in. To keep a $, use single quotes")
    return value
