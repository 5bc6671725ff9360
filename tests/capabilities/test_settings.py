import subprocess
import sys

import pytest
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.views.debug import ExceptionReporter

from capabilities import wire
from capabilities.keys import new_agreement_key
from capabilities.models import ModuleDecision
from capabilities.options import options
from capabilities.proofs import SigningKey
from outbox.models import AuditEntry
from outbox.site.identity import DIDCOMM, capabilities_setting
from tests.capabilities.helpers import DID, enable
from tests.support.processes import ROOT

SECRET = "z3u2" + "V" * 44
KEY = SigningKey(SECRET)


def problems(databases=()):
    return [
        each.msg
        for each in checks.run_checks(tags=["outbox"], databases=databases)
        if each.id.startswith("capabilities")
    ]


@pytest.mark.parametrize(
    ("given", "did", "key_id"),
    [
        ({}, "", ""),
        ({"DID": None, "SIGNING_KEY": "", "REGISTRY": ""}, "", ""),
        ({"SIGNING_KEY": f"{SECRET}\n"}, KEY.did, f"{KEY.did}#{KEY.public}"),
        ({"DID": KEY.did, "SIGNING_KEY": SECRET}, KEY.did, f"{KEY.did}#{KEY.public}"),
        ({"DID": f" {DID}\r\n"}, DID, f"{DID}#key-1"),
        ({"DID": "did:web:a%3A8443:b"}, "did:web:a%3A8443:b", "did:web:a%3A8443:b#key-1"),
        ({"DID": DID, "KEY_ID": "#key-2"}, DID, f"{DID}#key-2"),
        ({"DID": DID, "KEY_ID": f"{DID}#z"}, DID, f"{DID}#z"),
    ],
)
def test_the_did_and_the_key_id_follow_from_what_is_given(settings, given, did, key_id):
    settings.CAPABILITIES = given
    assert (options().did, options().key_id, problems()) == (did, key_id, [])
    assert SECRET not in repr(options())


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ([], "CAPABILITIES must be a dict"),
        ({"SIGNINGKEY": SECRET}, "Did you mean 'SIGNING_KEY'?"),
        ({"DID": "https://club.example"}, "['DID'] must be a DID such as 'did:web:club.example', not 'https://club"),
        *[({"DID": did}, "['DID'] must be a DID") for did in (SECRET, 5, "did:web:", "did:web:a b", f"{DID}#k")],
        ({"DID": "did:web:" + "a" * 10**6}, "['DID'] must be a DID"),
        ({"REGISTRY_DID": "registry.example"}, "['REGISTRY_DID'] must be a DID"),
        ({"SIGNING_KEY": KEY.public}, "['SIGNING_KEY'] is a public key"),
        *[
            ({"SIGNING_KEY": key}, "['SIGNING_KEY'] must be an Ed25519 secret key")
            for key in (SECRET[:-1], SECRET[1:], SECRET + "0", SECRET + "é", SECRET.encode(), SECRET * 10**4, 5)
        ],
        ({"DID": "did:key:z6MkOther", "SIGNING_KEY": SECRET}, f"not the did:key of 'SIGNING_KEY', which is {KEY.did}"),
        ({"DID": DID, "KEY_ID": "key-2"}, "['KEY_ID'] must be a DID with a fragment"),
        ({"DID": DID, "KEY_ID": "did:web:other#k"}, "['KEY_ID'] must be a key of our own DID"),
        ({"REGISTRY": "https://a.example"}, "['REGISTRY'] must be the name of a remote"),
        ({"REGISTRY": "r", "REGISTRY_DID": DID}, "['SIGNING_KEY'] is required"),
        ({"REGISTRY": "r", "SIGNING_KEY": SECRET}, "['REGISTRY_DID'] is required"),
        *[({"TRANSPORT": path}, "['TRANSPORT'] must be the dotted path") for path in ("no.such", "json", ".a.b", 5)],
        ({"PROOF_PURPOSE": "Authentication"}, "['PROOF_PURPOSE'] must be 'assertionMethod' or 'authentication'"),
        ({"DID": DID, "AGREEMENT_KEY": SECRET}, "['AGREEMENT_KEY'] must be an X25519, P-256 or secp256k1 secret key"),
        ({"SIGNING_KEY": SECRET, "AGREEMENT_KEY": new_agreement_key("P-256")}, "which a did:key cannot"),
        ({"DID": DID, "AGREEMENT_KEY_ID": "did:web:other#k"}, "['AGREEMENT_KEY_ID'] must be a key of our own DID"),
        ({"DID": DID, "KEY_ID": "#key-2", "TRANSPORT": DIDCOMM}, "['AGREEMENT_KEY_ID'] must be set to another id"),
        ({"TRANSPORT": "json.dumps"}, "must name a class with the method `exchange`"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_mistake_is_named_and_the_key_is_not_repeated(settings, given, said):
    settings.CAPABILITIES = given
    [problem] = problems()
    assert said in problem
    assert SECRET[4:20] not in problem


@pytest.mark.parametrize(
    ("given", "purpose"),
    [
        ({}, "assertionMethod"),
        ({"TRANSPORT": DIDCOMM}, "authentication"),
        ({"TRANSPORT": DIDCOMM, "PROOF_PURPOSE": "assertionMethod"}, "assertionMethod"),
    ],
)
def test_the_purpose_of_a_proof_follows_the_transport_unless_it_is_set(settings, given, purpose):
    settings.CAPABILITIES = {"SIGNING_KEY": SECRET} | given
    assert wire.document_for("list", {})["proof"]["proofPurpose"] == purpose


WITHOUT_THE_EXTRA = f"""
import sys
sys.modules.update(dict.fromkeys(["did_peer_2", "did_webvh", "joserfc", "nacl"]))
import django
django.setup()
from django.core.management import call_command
from django.test import override_settings
from capabilities import api, options, testing
call_command("capabilities", "keygen", "--agreement", "P-256")
with override_settings(CAPABILITIES={{"TRANSPORT": "{DIDCOMM}"}}):
    print(options.read()[1])
"""


@pytest.mark.slow
def test_the_app_loads_without_the_extra_and_says_how_to_install_it():
    done = subprocess.run([sys.executable, "-c", WITHOUT_THE_EXTRA], cwd=ROOT, capture_output=True, text=True)
    assert "django-waybill[didcomm]" in done.stdout, done.stderr


def test_the_demo_takes_only_the_choice_of_didcomm_from_the_real_setting(tmp_path):
    real = {"REGISTRY": "real", "REGISTRY_DID": DID, "SIGNING_KEY": SECRET}
    plain, mediated = (capabilities_setting(real | more, tmp_path, demo=True) for more in ({}, {"TRANSPORT": DIDCOMM}))
    assert real.items() & (plain.items() | mediated.items()) == set()
    assert ("TRANSPORT" in plain, mediated["TRANSPORT"]) == (False, DIDCOMM)


def test_with_a_bad_setting_nothing_is_decided_and_the_error_report_has_no_key(db, settings):
    settings.CAPABILITIES = {"DID": "club", "SIGNING_KEY": SECRET}
    try:
        enable()
    except ImproperlyConfigured:
        kind, error, traceback = sys.exc_info()
    report = ExceptionReporter(None, kind, error, traceback.tb_next)
    assert "CAPABILITIES['DID'] must be a DID" in str(error)
    assert "SIGNING_KEY" in report.get_traceback_html()
    assert SECRET not in report.get_traceback_html() + report.get_traceback_text()
    assert ModuleDecision.objects.count() == AuditEntry.objects.count() == 0


def test_a_registry_that_names_no_remote_gets_a_warning(db, settings, declare):
    settings.CAPABILITIES = {"SIGNING_KEY": SECRET, "REGISTRY": "registry", "REGISTRY_DID": DID}
    assert "there is no such remote" in problems(databases=["default"])[0]
    declare("registry", URL="https://registry.example")
    assert problems(databases=["default"]) == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_stored_key_is_read_as_it_was_saved(tmp_path, encoding):
    (tmp_path / "signing_key").write_bytes(f" {SECRET}\r\n".encode(encoding))
    assert capabilities_setting({}, tmp_path)["SIGNING_KEY"] == SECRET


@pytest.mark.parametrize("saved", [SECRET[:-1], KEY.public, f'{{"SIGNING_KEY": "{SECRET}"}}', "\n"])
def test_a_damaged_stored_key_is_named_by_its_file_and_kept(tmp_path, saved):
    path = tmp_path / "signing_key"
    path.write_text(saved)
    with pytest.raises(ImproperlyConfigured, match="Restore it") as raised:
        capabilities_setting({}, tmp_path)
    assert (str(path) in str(raised.value), SECRET[4:20] in str(raised.value), path.read_text()) == (True, False, saved)


@pytest.mark.parametrize("saved", [b"caf\xe9", SECRET.encode("utf-16-le"), SECRET.encode("utf-32")])
def test_a_stored_key_in_another_encoding_is_refused_and_kept(tmp_path, saved):
    (path := tmp_path / "signing_key").write_bytes(saved)
    with pytest.raises(ImproperlyConfigured, match="signing_key: line 1 is not UTF-8 text"):
        capabilities_setting({}, tmp_path)
    assert path.read_bytes() == saved
