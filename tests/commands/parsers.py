"""Every command and sub-command, found from the parsers themselves."""

import argparse
from importlib import import_module

from django.core.management import find_commands
from django.test import override_settings

from tests.support.processes import ROOT


def _beneath(words, parser):
    yield words, parser
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, child in action.choices.items():
                yield from _beneath(f"{words} {name}", child)


def all_parsers():
    """By the words that call each. `up` takes its defaults from the standalone site's settings."""
    found = {}
    for folder in (each for top in ("outbox", "escrow", "capabilities") for each in (ROOT / top).rglob("management")):
        for name in find_commands(str(folder)):
            module = import_module(".".join([*folder.relative_to(ROOT).parts, "commands", name]))
            with override_settings(WAYBILL_HOST="127.0.0.1", WAYBILL_PORT=8000):
                found.update(_beneath(name, module.Command().create_parser("waybill", name)))
    return found


def own_arguments(parser):
    others = (argparse._SubParsersAction, argparse._HelpAction)
    return [each for each in parser._actions if each.help != argparse.SUPPRESS and not isinstance(each, others)]


def flags(parser):
    return {flag for action in own_arguments(parser) for flag in action.option_strings}


PARSERS = all_parsers()
LEAVES = {words: parser for words, parser in PARSERS.items() if not parser._subparsers}
SUBCOMMANDS = {words: parser for words, parser in LEAVES.items() if " " in words}
