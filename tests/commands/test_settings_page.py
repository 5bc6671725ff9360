"""docs/settings.md has every setting and variable, and no others."""

import re
from dataclasses import asdict

import pytest
from django.core import checks

from escrow import options as escrow
from outbox import options as outbox
from outbox.remotes.config import RemoteConfig
from outbox.site.environment import VARIABLES
from tests.support.processes import ROOT

SECTIONS = dict(re.findall(r"(?ms)^## ([^\n]+)(.*?)(?=^## |\Z)", (ROOT / "docs/settings.md").read_text()))
UNKNOWN = {"?": 1}
URL = {"URL": "https://crm.example"}
REMOTE = asdict(RemoteConfig(url=""))


def rows(section):
    return {row[0]: row[1:] for row in re.findall(r"(?m)^\| `(\w+)` \| (.+?) \| (.+?) \| (.+?) \|$", SECTIONS[section])}


@pytest.mark.parametrize(
    ("section", "setting", "value", "defaults"),
    [
        ("`OUTBOX`", "OUTBOX", UNKNOWN, asdict(outbox.Options())),
        ("A remote", "OUTBOX", {"REMOTES": {"crm": URL | UNKNOWN}}, REMOTE),
        (
            "A remote's `RETRY`",
            "OUTBOX",
            {"REMOTES": {"crm": URL | {"RETRY": UNKNOWN}}},
            {name.removeprefix("retry_"): value for name, value in REMOTE.items()},
        ),
        ("`ESCROW`", "ESCROW", UNKNOWN, asdict(escrow.Options())),
        ("`CAPABILITIES`", "CAPABILITIES", UNKNOWN, {}),
    ],
    ids=["outbox", "remote", "retry", "escrow", "capabilities"],
)
def test_a_table_has_the_keys_that_are_accepted_and_their_defaults(settings, section, setting, value, defaults):
    setattr(settings, setting, value)
    [problem] = checks.run_checks(tags=["outbox"])
    assert sorted(rows(section)) == re.findall(r"\w+", problem.msg.partition("Choose from")[2])
    for key, (_, shown, _) in rows(section).items():
        if default := defaults.get(key.lower()):
            assert shown == (f"`{default}`" if isinstance(default, str) else f"{default:.0f}")


def test_each_variable_is_there():
    beside = re.findall(r"`(WAYBILL_\w+)`", SECTIONS["Variables"].partition("Each of these sets")[2])
    assert sorted([*rows("Variables"), *beside]) == sorted(VARIABLES)
    assert {name.removeprefix("WAYBILL_") for name in beside} < rows("`OUTBOX`").keys()
