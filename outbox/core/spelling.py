"""Naming things in errors."""

from outbox.core.schema import variable_names


def as_typed(sentence: str) -> str:
    """Replace each setting that a command's error names with the variable that sets it."""
    for (setting, *keys), variable in sorted(variable_names.items(), key=lambda item: -len(item[0])):
        if keys:
            sentence = sentence.replace(f"{setting}" + "".join(f"[{key!r}]" for key in keys), variable)
    return sentence


def dotted_name(function: object) -> str:
    return f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', function)}"
