"""What holds for every command, whichever are added."""

import io
import json
import re

import pytest
from django.core.management import (
    CommandError,
    call_command,
    execute_from_command_line,
    get_commands,
    load_command_class,
)
from django.db import connection, connections

from escrow.api import credit
from outbox.documents.api import propose
from outbox.files.api import drive
from outbox.models import AuditEntry
from outbox.webhooks import api as webhooks
from outbox.webhooks import catalogue
from tests.commands.parsers import LEAVES, PARSERS, SUBCOMMANDS, flags, own_arguments
from tests.support.helpers import command as run
from tests.support.helpers import emit
from tests.support.processes import ROOT

# For a required argument, by its name: a value that parses. Any other is given a name.
SOUND = {"amount": "1", "kind": "buyin", "payload": "{}", "path": "/a", "module": "git-trust"}
SOUND |= {"not_before": "2099-01-01"}
ODD = [
    "",
    " ",
    "nobody",
    "-1",
    "1e999",
    "nan",
    "a\udcffb",
    "\x1b[2J\n",
    "@",
    "@~nobody/x",
    "../..",
    "%s {0}",
    "9" * 5000,
]


@pytest.fixture
def world(crm, declare, settings, tmp_path, monkeypatch):
    """A little of each kind of work. Returns values that name it."""
    monkeypatch.chdir(tmp_path)
    for folder in ("drive", "source"):
        (tmp_path / folder).mkdir()
    (tmp_path / "source/a").write_text("a")
    declare(SIGNING_SECRETS=["whsec_" + "A" * 32])
    declare("cloud", URL=(tmp_path / "drive").as_uri())
    settings.OUTBOX = settings.OUTBOX | {"NODE": "berlin", "STAGING_DIR": tmp_path / "staging"}
    run("outbox", "remote", "add", "erp", crm.url)
    emit(key="erp", remote="erp")
    credit("erp", 5, external_id="wage")
    drive("cloud").write("a", b"a")
    document = str(propose("crm", title="Minutes").uid)
    return {"document": document, "peer": "crm", "source": "source", "file": "source/a", "url": crm.url}


def command_line(words, values=None, **changed):
    """The shortest that parses, with these arguments changed or added."""
    values = SOUND | {"remote": "cloud" if words.startswith("files") else "erp"} | (values or {}) | changed
    positional, named = [], []
    for action in own_arguments(LEAVES[words]):
        if action.dest in changed or (action.required and action.nargs != "*"):
            value = values.get(action.dest, "erp")
            if action.option_strings:
                named.append(f"{action.option_strings[0]}={value}")
            else:
                positional.append(value)
    return [*words.split(), *positional, *named]


def test_all_of_the_commands_are_found():
    apps = {"outbox", "escrow", "capabilities", "files", "documents", "webhooks"}
    assert {words.split()[0] for words in LEAVES} == {"up", *apps}
    assert {"outbox remote rotate", "files ls"} < SUBCOMMANDS.keys()


@pytest.mark.parametrize("words", PARSERS)
def test_the_help_describes_each_argument_and_none_of_djangos(words):
    parser = PARSERS[words]
    assert parser.description.endswith(".")
    assert [action.dest for action in own_arguments(parser) if not action.help] == []
    assert not re.search("--pythonpath|--force-color|--verbosity", parser.format_help())


def test_a_flag_means_the_same_wherever_it_is():
    shapes = {}
    for parser in LEAVES.values():
        for action in own_arguments(parser):
            for flag in action.option_strings:
                shapes.setdefault(flag, set()).add((action.dest, action.metavar, action.nargs))
    assert {flag: found for flag, found in shapes.items() if len(found) > 1} == {}


@pytest.mark.parametrize("words", SUBCOMMANDS)
def test_djangos_flags_may_come_before_or_after(words):
    command, *rest = command_line(words)
    for arguments in (["--traceback", "-v", "2", *rest], [*rest, "--traceback", "-v", "2"]):
        given = PARSERS[command].parse_args(arguments)
        assert (given.traceback, given.verbosity, given.skip_checks) == (True, 2, False)


def test_the_manual_has_each_command_with_its_flags_and_no_others():
    page = (ROOT / "docs/commands.md").read_text()
    settings = re.search(r"A `SETTING` is.*?\n\n", page, re.S)[0]
    rows = {}
    for usage in re.findall(r"(?m)^\| `([a-z].*?)` \|", page):
        words = re.match(r"[a-z][a-z -]*[a-z]\b", usage)[0]
        rows[words] = set(re.findall(r"--[a-z0-9-]+", usage.replace("SETTING", settings)))
    assert rows == {words: flags(parser) for words, parser in LEAVES.items()}


@pytest.mark.thorough
@pytest.mark.parametrize("command", sorted({words.split()[0] for words in SUBCOMMANDS}))
def test_whatever_is_typed_is_done_or_refused_in_one_line(world, command, monkeypatch):
    # Learning the state of the schema, and building the parser, take longer than any of these.
    instance = load_command_class(get_commands()[command], command)
    instance.create_parser = lambda *arguments: PARSERS[command]
    monkeypatch.setattr("outbox.management.subcommands.is_migrated", lambda *labels: True)
    lines = [
        command_line(words, world, **{action.dest: odd})
        for words, parser in SUBCOMMANDS.items()
        for action in own_arguments(parser)
        for odd in ODD
        # An odd folder may well exist, and be large.
        if words.startswith(command) and action.nargs != 0 and (action.dest, odd) != ("source", "../..")
    ]
    faults = {}
    for line in lines:
        try:
            call_command(instance, *line[1:], stdout=(out := io.StringIO()))
            said = out.getvalue()
        except CommandError as error:
            said = str(error) if "\n" not in str(error) and "Cannot use the database" not in str(error) else None
        except Exception as error:
            said, line = None, [*line, repr(error)]
        if said is None or "\x1b" in said:
            faults[repr([word[:100] for word in line])] = said
    assert (len(lines) > 50, faults) == (True, {})


def test_each_name_that_is_unknown_is_refused_by_that_name(world):
    names = {"remote", "peer", "document", "module", "guid", "keys", "file", "source"}
    tried = 0
    for words, parser in SUBCOMMANDS.items():
        for name in names & {action.dest for action in own_arguments(parser)}:
            if (words, name) not in {("outbox remote add", "remote"), ("escrow recover", "guid")}:
                needed = {"keys": "erp"} if "keys" in {action.dest for action in own_arguments(parser)} else {}
                with pytest.raises(CommandError, match="nobody"):
                    run(*command_line(words, world, **needed | {name: "nobody"}))
                tried += 1
    assert tried > 30


def test_each_listing_prints_json_with_the_names_of_its_columns(world, settings, monkeypatch):
    settings.OUTBOX = settings.OUTBOX | {"ENDPOINT_NETWORKS": ["127.0.0.1"]}
    monkeypatch.setattr(catalogue, "registry", {})
    webhooks.register_event("invoice.paid")
    webhooks.add_endpoint("acme", world["url"], events=["*"], actor="ada")
    for words in SUBCOMMANDS:
        if "--json" in flags(LEAVES[words]) and words != "outbox status":
            first, *_ = json.loads(run(*command_line(words, world), "--json"))
            heading = run(*command_line(words, world)).splitlines()[0]
            assert re.split("  +", heading.lower()) == [name.replace("_", " ") for name in first]


def test_a_dry_run_changes_nothing(world):
    before = AuditEntry.objects.count()
    assert run("outbox", "retry", "erp", "--dry-run") == "1 would be due now.\n"
    assert run("outbox", "discard", "erp", "--dry-run", "--reason", "r") == "1 would be discarded.\n"
    assert AuditEntry.objects.count() == before


def refusals(capsys):
    """How each sub-command ends, as it would from a shell."""
    found = set()
    for words in SUBCOMMANDS.keys() - {"capabilities keygen"}:
        with pytest.raises(SystemExit) as ended:
            execute_from_command_line(["manage.py", *command_line(words), "--skip-checks"])
        found.add((ended.value.code, *capsys.readouterr()))
    return found


@pytest.mark.only_on("sqlite")
@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("new", "The database '{}' is new or out of date. Run `migrate` first."),
        ("no/folder", "Cannot use the database '{}': unable to open database file."),
        ("text", "Cannot use the database '{}': file is not a database."),
    ],
)
def test_a_database_that_cannot_be_used_is_named(transactional_db, tmp_path, monkeypatch, capsys, name, said):
    (tmp_path / "text").write_text("Not a database. " * 100)
    connections.close_all()
    with monkeypatch.context() as patch:
        patch.setitem(connection.settings_dict, "NAME", tmp_path / name)
        assert refusals(capsys) == {(1, "", f"CommandError: {said.format(tmp_path / name)}\n")}


@pytest.mark.only_on("postgres")
def test_a_server_that_turns_us_away_is_one_line(transactional_db, monkeypatch, capsys):
    connections.close_all()
    with monkeypatch.context() as patch:
        patch.setitem(connection.settings_dict, "NAME", "misspelt")
        [(status, _, said)] = refusals(capsys)
    assert (status, said.count("\n"), 'database "misspelt" does not exist' in said) == (1, 1, True)
