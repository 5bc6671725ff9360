"""The manual's examples run, and its links lead somewhere."""

import re
import unittest
from importlib import import_module

import pytest
from django.core import checks
from django.db import transaction

from tests.host.models import Invoice
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(code, id=page.name)
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs(crm, declare, settings, tmp_path, code):
    settings.OUTBOX = settings.OUTBOX | {"NODE": "berlin", "STAGING_DIR": tmp_path / "staging"}
    declare("paris", URL=crm.url, SIGNING_SECRETS=["whsec_" + "A" * 32])
    declare("cloud", URL=tmp_path.as_uri())
    for name in ("pete", "casino", "registry"):
        declare(name, URL=crm.url)
    names = {"order": Invoice(), "INSTALLED_APPS": [], "DATABASES": {"default": {}}}
    exec(code, names)
    for name in {"OUTBOX", "Q_CLUSTER", "ESCROW", "CAPABILITIES"} & names.keys():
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


APPS = {
    "api.md": "outbox",
    "escrow.md": "escrow",
    "capabilities.md": "capabilities",
    "files.md": "outbox.files",
    "documents.md": "outbox.documents",
}


@pytest.mark.parametrize("page", [page for page in PAGES if page.name in APPS], ids=lambda page: page.name)
def test_the_manual_names_all_that_is_exported(page):
    api, text = import_module(f"{APPS[page.name]}.api"), page.read_text()
    assert [name for name in api.__all__ if f"`{name}" not in text] == []
