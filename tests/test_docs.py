"""The manual's examples run, and its links lead somewhere."""

import re
import unittest

import pytest
from django.core import checks
from django.db import transaction

import escrow.api
import outbox.api
from tests.host.models import Invoice
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(code, id=page.name)
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs(crm, declare, settings, code):
    for name in ("pete", "casino"):
        declare(name, URL=crm.url)
    names = {"order": Invoice(), "INSTALLED_APPS": [], "DATABASES": {"default": {}}}
    exec(code, names)
    for name in {"OUTBOX", "Q_CLUSTER", "ESCROW"} & names.keys():
        setattr(settings, name, names[name])
    assert checks.run_checks(tags=["outbox"]) == []
    if case := names.get("OrderTests"):
        with transaction.atomic():
            for method in unittest.defaultTestLoader.getTestCaseNames(case):
                getattr(case(method), method)()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize(("api", "page"), [(outbox.api, "api.md"), (escrow.api, "escrow.md")])
def test_the_manual_names_all_that_is_exported(api, page):
    text = (ROOT / "docs" / page).read_text()
    assert [name for name in api.__all__ if f"`{name}" not in text] == []
