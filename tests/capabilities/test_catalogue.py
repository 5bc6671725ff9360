import functools

import pytest

from capabilities import api, catalogue
from tests.capabilities.helpers import DID, POLLS, QUORUM

DEEP = functools.reduce(lambda inner, _: [inner], range(5000), [])


def test_git_trust_is_built_in():
    [module] = catalogue.served()
    assert (str(module), module.title, module.needs_authority) == ("git-trust@0.1", "Git Commit Trust", True)
    assert {name: module.manifest[name] for name in ("specs", "vocabulary", "roles", "externalAdapters")} == {
        "specs": ["git-trust/*"],
        "vocabulary": {"actions": ["git.commit.sign"], "resourcePattern": "<org>[/<repo>]"},
        "roles": {"grant": ["operator"], "view": ["member"]},
        "externalAdapters": [{"kind": "github-action", "ref": "OpenVTC/openvtc/.github/actions/verify-trust"}],
    }


def test_every_optional_member_is_accepted_and_registering_twice_is_harmless():
    manifest = catalogue.GIT_TRUST | POLLS
    manifest |= {"lifecycleHooks": ["a"], "consentClass": {"grant": "elevated"}, "configSchema": "p", "ext": {"a.b": 1}}
    assert api.register_module(manifest) == api.register_module(manifest)
    with pytest.raises(api.InvalidModule, match=r"polls@1\.0 is already in the catalogue"):
        api.register_module(POLLS)
    for version in ("1.10", "1.9"):
        api.register_module(POLLS | {"version": version})
    assert [module.version for module in catalogue.served("polls")] == ["1.0", "1.9", "1.10"]


@pytest.mark.parametrize(
    ("manifest", "said"),
    [
        *[({key: POLLS[key] for key in POLLS if key != name}, name) for name in ("capability", "version", "specs")],
        *[(POLLS | {"capability": slug}, "at 'capability'") for slug in ("Polls", "-a", "a_b", "", "a\n", "a" * 65, 5)],
        *[(POLLS | {"version": version}, "at 'version'") for version in ("1", "1.0.0", "v1.0", 1.5, "1.0\n", "١.٠")],  # noqa: RUF001
        (POLLS | {"specs": []}, "at 'specs'"),
        (POLLS | {"colour": "red"}, "'colour' was unexpected"),
        (POLLS | {"vocabulary": {"resourcePattern": "x"}}, "'actions' is a required"),
        (POLLS | {"externalAdapters": [{"kind": "a"}]}, "at 'externalAdapters.0'"),
        (POLLS | {"roles": {"grant": "operator"}}, "at 'roles.grant'"),
        (POLLS | {"consentClass": {"grant": "high"}}, "at 'consentClass.grant'"),
        (POLLS | {"title": "a\0"}, "NUL"),
        ("polls", "not of type 'object'"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_manifest_is_named_and_not_served(manifest, said):
    with pytest.raises(api.InvalidModule, match=r"^The manifest") as raised:
        api.register_module(manifest)
    assert said in str(raised.value)
    assert len(catalogue.served()) == 1


@pytest.mark.parametrize("schema", [{"type": "thing"}, {"properties": {"a": {"pattern": "("}}}, "text", {"a": DEEP}])
def test_a_bad_schema_is_named_and_not_served(schema):
    with pytest.raises(api.InvalidModule, match=r"^The config schema of 'polls'"):
        api.register_module(POLLS, config_schema=schema)
    assert len(catalogue.served()) == 1


def test_a_reference_must_stay_within_its_schema_and_nothing_is_fetched(receiver):
    for ref in (f"{receiver.url}/schema", "#/$defs/missing", "#missing"):
        with pytest.raises(api.InvalidModule, match=r"^The config schema of 'polls' refers to .*, which it lacks"):
            api.register_module(POLLS, config_schema={"properties": {"quorum": {"$ref": ref}}})
    hidden = api.register_module(POLLS | {"version": "2.0"}, config_schema={"$ref": "#/a", "a": {"$ref": receiver.url}})
    with pytest.raises(api.InvalidModule, match="which it lacks"):
        hidden.clean_config({}, did=DID)
    assert (receiver.requests, len(catalogue.served())) == ([], 2)
    module = api.register_module(POLLS, config_schema={"$ref": "#/$defs/all", "$defs": {"all": QUORUM, "any": True}})
    assert module.clean_config({"quorum": 2}, did=DID) == {"quorum": 2}


def test_a_schema_may_require_the_authority_that_we_supply():
    schema = QUORUM | {"required": ["authority", "quorum"]}
    clean = api.register_module(POLLS, config_schema=schema, needs_authority=True).clean_config
    whole = {"quorum": 2, "authority": DID}
    assert clean({"quorum": 2}, did=DID) == clean(whole, did=DID) == whole
    with pytest.raises(api.InvalidConfig, match="'quorum' is a required"):
        clean({}, did=DID)


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"quorom": 1}, "Unknown settings are not allowed ('quorom'"),
        ({"authority": DID}, "'authority'"),
        ({"quorum": 0}, "at 'quorum': 0 is less than"),
        ([], "must be an object, not list"),
        ({1: 2}, "a key that is not text"),
        ({"quorum": {1}}, "contains a set"),
        *[({"quorum": number}, "contains a number") for number in (float("nan"), float("inf"), 2**53, -1e21)],
        *[(config, "NUL or a lone surrogate") for config in ({"\0": 1}, {"quorum": "\ud800"})],
        ({"quorum": DEEP}, "nested more than 32"),
        *[({"quorum": large}, "over 16,384 bytes") for large in ("é" * 9000, [0] * 10**6)],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_config_is_named(config, said):
    with pytest.raises(api.InvalidConfig, match=r"^The config of polls@1\.0") as raised:
        api.register_module(POLLS, config_schema=QUORUM).clean_config(config, did=DID)
    assert said in str(raised.value)


def test_the_authority_is_our_own_did():
    clean = catalogue.find("git-trust", "0.1").clean_config
    assert clean(None, did=DID) == clean({"authority": f"{DID} "}, did=DID) == {"authority": DID}
    for authority in ("did:web:other.example", None, ""):
        with pytest.raises(api.InvalidConfig, match="only our own DID"):
            clean({"authority": authority}, did=DID)
    with pytest.raises(api.InvalidConfig, match=r"set 'DID' or"):
        clean(None, did="")
