"""The standalone site's entry point, as a shell sees it."""

import os
import signal
import subprocess
from importlib import metadata

import pytest

from tests.commands.parsers import PARSERS
from tests.support.processes import PATIENCE

pytestmark = pytest.mark.slow


def spawn(site, *arguments, **options):
    return subprocess.Popen([*site.command, *arguments], cwd=site.path, env=site.env, stderr=subprocess.PIPE, **options)


def test_help_lists_our_commands_and_leaves_nothing_behind(site):
    listed = {line.split()[0] for line in site.manage().stdout.splitlines() if line.startswith("  ")}
    assert listed - {"check", "migrate", "changepassword"} == {words for words in PARSERS if " " not in words}
    assert site.manage("--version").stdout == f"Waybill {metadata.version('django-waybill')}\n"
    assert "--key-from MEMBER" in site.manage("outbox", "emit", "--help").stdout
    assert list(site.path.iterdir()) == []


def test_a_command_in_the_wrong_folder_leaves_nothing_behind(site):
    done = site.manage("outbox", "status", check=False)
    assert (done.returncode, "There is no data folder at" in done.stderr, done.stderr.count("\n")) == (1, True, 1)
    assert "no issues" in site.manage("check").stdout
    assert list(site.path.iterdir()) == []


def test_a_mistake_is_one_line_that_names_what_was_typed(site):
    site.migrated(".")
    for variables, arguments, said in (
        ({}, "outbox emit crm / {}", "Declare it in WAYBILL_REMOTES"),
        ({"WAYBILL_ALLOWED_NETWORKS": "lan"}, "outbox remote --skip-checks", "WAYBILL_ALLOWED_NETWORKS must"),
        ({"DATABASE_URL": f"sqlite:///{site.path}/no/db"}, "migrate", "Cannot use the database"),
        ({"DATABASE_URL": f"sqlite:///{site.path}/no/db"}, "up --port 0", "Cannot use the database"),
        ({"DJANGO_SETTINGS_MODULE": "shop.settings"}, "up", "Unset DJANGO_SETTINGS_MODULE"),
    ):
        usual, site.env = site.env, site.env | variables
        done = site.manage(*arguments.split(), check=False)
        site.env = usual
        assert (done.returncode, said in done.stderr, done.stderr.count("\n")) == (1, True, 1), done.stderr


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_output_that_nobody_reads_ends_it_quietly(site, unbuffered):
    site.env["PYTHONUNBUFFERED"] = unbuffered
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "wb") as output, spawn(site.migrated("."), "outbox", "remote", stdout=output) as process:
        assert (process.communicate(timeout=PATIENCE)[1], process.returncode) == (b"", 141)


def test_ctrl_c_ends_it_quietly_and_queues_nothing(site, receiver):
    site.migrated(".").manage("outbox", "remote", "add", "crm", receiver.url)
    # Tests that are run in the background would pass on that they ignore the signal.
    heeding = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        process = spawn(site, "outbox", "emit", "crm", "/", "-", "--lines", stdin=subprocess.PIPE)
    finally:
        signal.signal(signal.SIGINT, heeding)
    with process:
        # More than a pipe holds, so it is reading by the time that this returns.
        process.stdin.write(b"{}\n" * 400_000)
        process.stdin.flush()
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=PATIENCE)[1], process.returncode) == (b"", 130)
    assert site.manage("outbox", "drain").returncode == len(receiver.requests) == 0
