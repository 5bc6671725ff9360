import io
import json
import stat
from functools import partial

import pytest
from django.core.management import CommandError

from capabilities.options import options
from capabilities.proofs import SigningKey
from capabilities.testing import assert_converged
from outbox.testing import drain
from tests.capabilities.helpers import DID, audited, decision
from tests.support.helpers import command
from tests.support.site import Site

run = partial(command, "capabilities")


def test_a_module_is_planned_enabled_retried_checked_and_disabled(registry):
    assert run("list").split()[-2:] == ["no", "-"]
    assert "would be enabled" in run("enable", "git-trust", "--dry-run")
    assert audited() == []
    registry.refuse()
    assert "Its projection is pending. Due" in run("enable", " Git-Trust@0.1 ", "--reason", "Voted")
    assert decision().enabled_by.startswith("command")
    drain()
    [listed] = json.loads(run("list", "--json", "--status", "enabled"))
    assert (listed["state"], "permissionDenied" in listed["why"]) == ("failed", True)
    registry.relent()
    run("retry", "git-trust")
    drain()
    registry.forget()
    run("check-drift")
    drain()
    assert_converged(registry)
    assert "would be disabled" in run("disable", "git-trust", "--dry-run")
    assert "git-trust@0.1 is disabled, as generation 2" in run("disable", "git-trust", "--reason", "Done")
    assert decision().reason == "Done"


def test_a_decision_can_be_limited_to_the_plan_that_a_dry_run_showed(identity):
    for verb, generation in [("enable", 1), ("disable", 2), ("enable", 3)]:
        assert f"as generation {generation}." in run(verb, "git-trust", "--dry-run")
        with pytest.raises(CommandError, match="decided again since that plan"):
            run(verb, "git-trust", "--generation", generation - 2)
        run(verb, "git-trust", "--generation", generation)
    assert audited() == ["enabled", "disabled", "enabled"]


@pytest.mark.parametrize("source", ["argument", "utf-8-sig", "utf-16", "stdin"])
def test_a_config_is_read_as_it_was_saved(identity, polls, tmp_path, monkeypatch, source):
    text, path = '{\r\n  "quorum": 3\r\n}\r\n', tmp_path / "a config.json"
    path.write_bytes(text.encode(source if source.startswith("utf") else "utf-8"))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(path.read_bytes())))
    said = run("enable", "polls@2.0", "--config", {"argument": text, "stdin": "-"}.get(source, f"@{path}"))
    assert (decision("polls").config, "No registry is set" in said) == ({"quorum": 3}, True)


def test_a_mistake_is_one_line_that_names_it(identity, polls, tmp_path, settings):
    (tmp_path / "large").write_text(" " * 10**6 + "{}")
    for arguments, said in [
        *[([verb, "chess"], "These are served: git-trust@0.1, polls@1.0") for verb in ("enable", "disable", "retry")],
        (["enable", "polls"], "Say which version: polls@1.0 or polls@2.0."),
        (["enable", "git-trust", "--config", "{a}"], "The config is not JSON"),
        (["enable", "git-trust", "--config", '{"a": 1}'], "Unknown settings"),
        (["enable", "git-trust", "--config", f"@{tmp_path}/none"], "Cannot read"),
        (["enable", "git-trust", "--config", f"@{tmp_path}/large"], "is over 16,384 bytes"),
        (["enable", "git-trust", "--reason", "\udcff"], "lone surrogate"),
        (["disable", "git-trust"], "is not enabled"),
        (["retry", "git-trust"], "is not waiting"),
    ]:
        with pytest.raises(CommandError) as raised:
            run(*arguments)
        assert said in str(raised.value)
    settings.CAPABILITIES = {"DID": "club"}
    with pytest.raises(CommandError, match=r"CAPABILITIES\['DID'\] must be a DID"):
        run("enable", "git-trust")
    assert audited() == []


def test_keygen_needs_no_database_and_no_valid_settings(settings):
    settings.CAPABILITIES = {"SIGNING_KEY": "broken"}
    made = settings.CAPABILITIES = json.loads(run("keygen"))
    assert options().did == made["DID"] == SigningKey(made["SIGNING_KEY"]).did
    assert json.loads(run("keygen")) != made


def test_identity_shows_only_the_public_key(identity, settings):
    assert run("identity").split() == f"DID {DID} Key id {DID}#key-1 Public key {options().signing_key.public}".split()
    settings.CAPABILITIES = {}
    with pytest.raises(CommandError, match="keygen"):
        run("identity")


@pytest.mark.slow
def test_the_standalone_site_makes_one_private_key_unless_it_is_given_one(tmp_path):
    stored = tmp_path / "waybill-data/signing_key"
    stored.parent.mkdir(mode=0o700)
    given = Site(tmp_path, WAYBILL_CAPABILITIES='{"SIGNING_KEY": "z3u2-not-a-key"}').manage("check", check=False)
    assert "CAPABILITIES['SIGNING_KEY'] must be" in given.stderr
    assert ("not-a-key" in given.stderr, stored.exists()) == (False, False)
    made = Site(tmp_path).setting("CAPABILITIES")
    assert (made, stat.S_IMODE(stored.stat().st_mode)) == ({"SIGNING_KEY": stored.read_text().strip()}, 0o600)
    assert SigningKey(made["SIGNING_KEY"])
    assert Site(tmp_path, WAYBILL_CAPABILITIES=json.dumps({"DID": DID})).setting("CAPABILITIES") == made | {"DID": DID}
