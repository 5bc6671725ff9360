"""The manual says what the code does."""

import ast
import inspect
import itertools
import os
import re
import shlex
import subprocess
import sys
import types
import unittest
from importlib import import_module
from operator import attrgetter

import pytest
from django.core import checks
from django.core.files.base import ContentFile
from django.core.files.storage import default_storage
from django.core.management import get_commands, load_command_class
from django.db import transaction

from capabilities.models import ModuleDecision
from escrow.models import Crossing, Order
from outbox.core import jobs
from outbox.documents.models import Document, Envelope
from outbox.files.models import PendingOp
from outbox.models import Message
from outbox.monitoring import panels
from outbox.monitoring.alerts import findings
from tests.host.models import Invoice
from tests.support.processes import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.glob("*.md"))]
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.S | re.M)
# The first line of a block that is one file of the example app or of the tutorial's project.
APP_FILE = re.compile(r"# ([\w/]+\.py)\n")
SETTINGS = {"OUTBOX", "Q_CLUSTER", "ESCROW", "CAPABILITIES", "STORAGES"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    found = FENCE.findall(page.read_text())
    return [re.sub(f"(?m)^{indent}", "", text) for indent, named, text in found if named == language]


def prose(page):
    return FENCE.sub("", page.read_text())


def sections(page, level):
    """The text under each heading of one level."""
    parts = re.split(r"(?m)^(#+) (.+)\n", prose(page))[1:]
    return {title: text for marks, title, text in zip(*[iter(parts)] * 3, strict=True) if len(marks) == level}


class Assertions(ast.NodeTransformer):
    """Runs an example, and records which of its assertions ran and passed."""

    def __init__(self):
        self.written, self.passed = set(), set()

    def run(self, code, names):
        names["record_passed"] = self.passed.add
        exec(compile(ast.fix_missing_locations(self.visit(ast.parse(code))), "example", "exec"), names)

    def visit_Assert(self, node):
        return self.recorded(node, [node.test])

    def visit_Expr(self, node):
        call = node.value
        if isinstance(call, ast.Call) and ast.unparse(call.func).rpartition(".")[2].startswith("assert"):
            return self.recorded(node, call.args)
        return node

    def recorded(self, node, arguments):
        """An assertion about literals alone checks nothing, so it is not counted."""
        parts = [part for argument in arguments for part in ast.walk(argument)]
        is_helper = isinstance(node, ast.Expr) and "assert_" in ast.unparse(node.value.func)
        if not (is_helper or any(isinstance(part, ast.Name) for part in parts)):
            return node
        self.written.add(node.lineno)
        return [node, *ast.parse(f"record_passed({node.lineno})").body]


@pytest.mark.parametrize(
    ("code", "written", "passed"),
    [
        ("# We assert nothing.\nasserted = 'assert'", set(), set()),
        ("assert True\nassert 1 + 1 == 2", set(), set()),
        ("def never_called(x):\n    assert x", {2}, set()),
        ("try:\n    assert len('')\nexcept AssertionError:\n    pass", {2}, set()),
        ("import unittest\nassert len('a')\nunittest.TestCase().assertTrue(len('a'))", {2, 3}, {2, 3}),
    ],
)
def test_an_assertion_counts_only_if_it_ran_and_could_have_failed(code, written, passed):
    assertions = Assertions()
    assertions.run(code, {})
    assert (assertions.written, assertions.passed) == (written, passed)


@each_page
def test_no_block_escapes_these_tests(page):
    languages = {named for _indent, named, _text in FENCE.findall(page.read_text())}
    assert languages <= {"python", "sh", "mermaid", "http", "ini", "nginx", "json", "text"}
    assert "```" not in prose(page)


@pytest.mark.parametrize(
    "code",
    [pytest.param(code, id=page.name) for page in PAGES for code in blocks(page, "python") if not APP_FILE.match(code)],
)
def test_an_example_runs_and_proves_something(crm, declare, settings, tmp_path, monkeypatch, code):
    settings.OUTBOX = settings.OUTBOX | {"NODE": "berlin", "STAGING_DIR": tmp_path / "staging"}
    declare("paris", URL=crm.url, SIGNING_SECRETS=["whsec_" + "A" * 32])
    declare("cloud", URL=tmp_path.as_uri())
    for name in ("pete", "casino", "registry"):
        declare(name, URL=crm.url)
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    names = vars(module)
    names.update(order=Invoice(), INSTALLED_APPS=[], DATABASES={"default": {}}, urlpatterns=[], BASE_DIR=tmp_path)
    assertions = Assertions()
    try:
        assertions.run(code, names)
        for name in SETTINGS & names.keys():
            setattr(settings, name, getattr(settings, name) | names[name] if name == "STORAGES" else names[name])
        assert checks.run_checks(tags=["outbox"]) == []
        if "STORAGES" in names:
            assert default_storage.open(default_storage.save("a.txt", ContentFile(b"a"))).read() == b"a"
        for case in [each for each in names.values() if inspect.isclass(each) and each.__module__ == "example"]:
            for method in unittest.defaultTestLoader.getTestCaseNames(case):
                with transaction.atomic():
                    getattr(case(method), method)()
        assert assertions.passed == assertions.written
        assert assertions.passed or SETTINGS & names.keys() or names["urlpatterns"] or names["INSTALLED_APPS"]
    finally:
        # Signals hold their receivers weakly, so this disconnects the example's.
        names.clear()


@pytest.mark.slow
def test_the_example_app_passes_its_tests(tmp_path):
    (tmp_path / "purges").mkdir()
    (tmp_path / "purges/__init__.py").touch()
    (tmp_path / "host_settings.py").write_text(
        "from tests.settings import *\nINSTALLED_APPS += ['purges']\nDATABASES['default']['TEST'] = {'MIGRATE': False}"
    )
    for code in blocks(DOCS / "extending.md", "python"):
        if named := APP_FILE.match(code):
            (tmp_path / named[1]).write_text(code)
    run = subprocess.run(
        [sys.executable, "-m", "django", "test", "purges", "--settings", "host_settings"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert (run.returncode, "Ran 1 test" in run.stderr) == (0, True), run.stderr


def command_lines(page):
    """The arguments of each `waybill` or `manage.py` in a shell block, and of each `waybill` in a sentence."""
    lines = [line for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines()]
    if page.name in {"runbook.md", "backups.md", "deployment.md"}:
        lines += re.findall(r"`((?:waybill|manage\.py) [^`]+)`", prose(page))
    for line in lines:
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        words = ["|", *lexer, "|"]
        for at, word in enumerate(words):
            is_run = words[at - 1][0] in "|&;" or "=" in words[at - 1] or "python" in words[at - 1]
            if is_run and word.rpartition("/")[2] in {"waybill", "manage.py"}:
                yield list(itertools.takewhile(lambda each: each[:1] not in "|&;<>", words[at + 1 :]))


@each_page
def test_command_lines_parse(page, settings):
    settings.WAYBILL_HOST, settings.WAYBILL_PORT = "127.0.0.1", "8000"
    apps = get_commands() | {"up": "outbox.site"}
    for name, *arguments in command_lines(page):
        if "--help" not in [name, *arguments] and name not in {"help", "--version"}:
            load_command_class(apps[name], name).create_parser("waybill", name).parse_args(arguments)


def test_command_lines_are_found():
    found = list(command_lines(DOCS / "backups.md"))
    assert ["outbox", "remote", "pause", "casino", "--reason", "Restored from a backup"] in found


def anchors(page):
    """As GitHub makes them."""
    titles = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_every_page_is_listed_for_users_or_for_maintainers():
    contents = sections(ROOT / "README.md", 2)["Manual"] + sections(ROOT / "CONTRIBUTING.md", 1)["Contributing"]
    assert set(re.findall(r"\(docs/([\w-]+\.md)\)", contents)) == {page.name for page in DOCS.glob("*.md")}


STATES = {
    "messages.md": [Message.State.values],
    # The two values of `Snapshot.landed`.
    "snapshots.md": [["landed", "dropped"]],
    "escrow.md": [Crossing.State.values, Order.State.values],
    "capabilities.md": [ModuleDecision.State.values],
    "files.md": [PendingOp.State.values],
    "documents.md": [Document.State.values, Envelope.State.values],
}


@pytest.mark.parametrize("name", STATES)
def test_each_kind_of_work_has_one_shape_of_page(name):
    assert list(sections(DOCS / name, 2)) == ["Example", "Guarantee", "States", "Reference"]
    assert "Not guaranteed" in sections(DOCS / name, 2)["Guarantee"]


@pytest.mark.parametrize("name", STATES)
def test_a_diagram_names_exactly_its_models_states(name):
    arrows = [re.findall(r"(\S+) --> ([^\s:]+)", diagram) for diagram in blocks(DOCS / name, "mermaid")]
    states = [set(each) for each in STATES[name]]
    assert [{target for _source, target in each} for each in arrows] == states
    assert [{*itertools.chain(*each)} - {"[*]"} for each in arrows] == states


def test_the_runbook_covers_every_alert():
    kinds = panels.registry.values()
    titles = {f"{kind.name}.{trouble.name}": trouble.title for kind in kinds for trouble in kind.troubles}
    others = {findings.WORKERS, f"{findings.FAILING}<job>", "<kind>.overdue.<remote>"}
    others |= {"remote.down.<remote>", "remote.failing.<remote>"}
    entries = {key.strip("`"): text for key, text in sections(DOCS / "runbook.md", 3).items()}
    assert entries.keys() == titles.keys() | others
    # One makes the troubles' alerts, and one those for what cannot be counted. A new one needs an entry.
    assert inspect.getsource(findings).count("Finding(") == len(others) + 2
    for key, text in entries.items():
        assert re.findall(r"(?m)^- \*(\w+):\*", text) == ["Confirm", "Do", "Unsafe"], key
        assert text.lstrip().startswith(f"**{titles.get(key, '')}"), key
    overdue = entries["<kind>.overdue.<remote>"]
    assert [kind.name for kind in kinds if kind.owed and f"`{kind.name}`" not in overdue] == []


def test_the_table_of_jobs_has_each_with_its_tick():
    rows = re.findall(r"(?m)^\| `(\S+)` \| (\d+) ([sh]) ", sections(DOCS / "monitoring.md", 2)["Health"])
    shown = {name: int(count) * (3600 if unit == "h" else 1) for name, count, unit in rows}
    assert shown == {job.name: job.every for job in jobs.registry.values()}


MODULES = {title.strip("`"): text for title, text in sections(DOCS / "api.md", 3).items()}


def first_cells(text):
    return [line.split("|")[1] for line in text.splitlines() if line.startswith("| `")]


def bare(function):
    """Its parameters as the manual shows them: with no types, and `...` for a private default."""
    shown = [
        each.replace(annotation=each.empty, default=... if type(each.default) is object else each.default)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(shown)).replace("Ellipsis", "...").replace("'", '"')


@pytest.mark.parametrize("name", MODULES)
def test_the_api_page_has_the_real_names_and_signatures(name):
    module, text = import_module(name), MODULES[name]
    shown = dict(re.findall(r"`([\w.]+)(\([^`]*\))?`", " ".join(first_cells(text))))
    for path, parameters in shown.items():
        found = attrgetter(path)(module)
        if parameters or inspect.isfunction(found):
            assert parameters == bare(found), path
    assert [each for each in module.__all__ if not re.search(rf"`{each}\b", text)] == []


@pytest.mark.parametrize("name", [name for name in MODULES if name.endswith(".models")])
def test_the_api_page_has_the_real_attributes(name):
    for model, is_owed, listed in re.findall(r"(?m)^\| `(\w+)`(, owed)? \|(.*)", MODULES[name]):
        owed = ["objects.owed", "objects.needing_attention", "attempts", "last_error", "due_at"] if is_owed else []
        assert attrgetter(*re.findall(r"`([\w.]+)[`(]", listed), *owed)(getattr(import_module(name), model))
