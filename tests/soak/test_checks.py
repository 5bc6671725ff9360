"""Each check passes a sound record, and names what is wrong with a doctored one."""

import json

import pytest

from tests.soak.run import never_happened
from tests.soak.work import KINDS
from tests.soak.work.base import digest
from tests.soak.work.files import FOLDER, THEIRS


def arrival(name):
    return {"name": name, "id": f"msg_{name}", "body": name, "signed": True, "sent_at": 1, "at_thaw": False}


def snapshot(path, built_at, changes):
    stock = {"pen": changes}
    return {"path": path, "built_at": built_at, "changes": changes, "stock": stock, "was_frozen": False}


def change(verb, path, value=""):
    return {"verb": verb, "path": path, "value": value}


def documents(judged):
    states = {"admit 1": "admitted", "reject 2": "rejected", "admit 3": "admitted", "later admit 4": "admitted"}
    return {"logs": {"d": ["admit 1", "later admit 4", "admit 3"]}, "states": states, "judged": judged}


ADA, TERMS = "ada", {"version": "1.0", "config": {"quorum": 5}}
SOUND = {
    "inbox": {"asked": [], "stored": {"handled": ["a"]}, "heard": {"sent": ["a", "b"], "acknowledged": ["a", "a"]}},
    "webhooks": {
        "asked": [
            {"name": name, "type": "user.created", "key": key, "stream": "s"} for name, key in ("ak", "bl", "ck")
        ],
        "stored": {},
        "heard": [arrival(name) | {"path": path} for path in ("/all", "/users") for name in "aba"],
    },
    "handlers": {
        "asked": [{"name": "a"}, {"name": "b"}],
        "stored": {"handled": [{"name": "a", "charge": "ch_1"}, {"name": "b"}]},
        "heard": [{"description": "a", "id": "ch_1"}],
    },
    "messages": {
        "asked": [
            {"name": "a", "key": "k", "stream": "s"},
            {"name": "b", "key": None, "stream": "s"},
            {"name": "c", "key": "k", "stream": None},
        ],
        "stored": {"states": {"msg_a": "delivered", "msg_b": "delivered"}},
        "heard": [arrival("a"), arrival("b"), arrival("a")],
    },
    "snapshots": {
        "asked": [{"item": "pen", "count": 1}, {"item": "pen", "count": 2}],
        "stored": {},
        "heard": [snapshot("/provided", 1, 1), snapshot("/provided", 2, 2), snapshot("/pushed", 3, 2)],
    },
    "escrow": {
        "asked": [{"guid": "wage", "account": ADA, "cents": 1000}],
        "stored": {
            "entries": [["wage", ADA, 1000], ["in", ADA, -300], ["order", ADA, -200]],
            "balances": {ADA: 500},
            "mismatches": [],
        },
        "heard": [
            {"guid": "in", "matrix_user": ADA, "kind": "buyin", "amount": 3, "verdicts": [{"ok": True}] * 2},
            {"guid": "big", "matrix_user": ADA, "kind": "buyin", "amount": 99, "verdicts": [{"ok": False}]},
            {"guid": "order", "buyer": ADA, "price": 2, "verdicts": [{"status": "placed"}]},
        ],
    },
    "modules": {
        "asked": [{"slug": "on", "terms": TERMS}, {"slug": "off", "terms": TERMS}, {"slug": "off", "terms": None}],
        "stored": {"enabled": {"on": TERMS}},
        "heard": {"enabled": {"on": TERMS}},
    },
    "files": {
        "asked": [
            change("mkdir", "x"),
            change("write", "x/a", "one"),
            change("write", "x/b", "two"),
            change("rename", "x", "y"),
            change("trash", "y/b"),
            change("write", "shared/0.txt", "ours"),
        ],
        "stored": {"blobs": []},
        "heard": {path: digest(content) for path, content in THEIRS.items()}
        | {"shared": FOLDER, "shared/0 (sync-conflict 17).txt": "ours", "y": FOLDER, "y/a": "one"}
        | {".waybill/uploads": FOLDER, ".waybill/trash/17-b": "two"},
    },
    "documents": {
        "asked": [{"document": "d", "update": update} for update in ("admit 1", "reject 2", "admit 3")],
        "stored": documents(["later admit 4"]),
        "heard": {"asked": [{"document": "d", "update": "later admit 4"}], "stored": documents(["admit 1"])},
    },
    "hosts": {"asked": [{"name": "a"}], "stored": {}, "heard": {"files": {"a": "a"}, "messages": ["a"]}},
}
# A kind of work, what is done to its record, and what must be said.
DOCTORED = [
    ("inbox", "heard['acknowledged'].append('b')", "request lost"),
    ("inbox", "stored['handled'] *= 2", "request handled twice"),
    ("inbox", "stored['handled'].append('forged 0')", "request unasked"),
    ("webhooks", "del heard[1]", "event lost"),
    ("webhooks", "del heard[0]", "stream out of order"),
    ("webhooks", "heard[2]['path'] = '/invoices'", "event unasked"),
    ("webhooks", "heard[2]['id'] = 'msg_other'", "event changed"),
    ("handlers", "stored['handled'].append({'name': 'b'})", "handler's writes not once"),
    ("handlers", "del stored['handled'][1]", "handler's writes not once"),
    ("handlers", "heard.append({'description': 'a', 'id': 'ch_2'})", "reply lost"),
    ("messages", "del heard[1]", "message lost"),
    ("messages", "del heard[0]", "stream out of order"),
    ("messages", "heard[2]['sent_at'] += 1", "stream out of order"),
    ("messages", "heard[1]['name'] = 'c'", "message unasked"),
    ("messages", "heard[2]['id'] = 'msg_other'", "message changed"),
    ("messages", "heard[1]['signed'] = False", "message changed"),
    ("messages", "stored['states']['msg_b'] = 'parked'", "message misrecorded"),
    ("snapshots", "heard[0]['stock'] = {}", "snapshot wrong"),
    ("snapshots", "heard.reverse()", "snapshot stale"),
    ("snapshots", "heard.append(heard[-1])", "snapshot stale"),
    ("snapshots", "del heard[1]", "snapshot missing"),
    ("escrow", "stored['entries'].append(['in', 'ada', -300])", "money moved twice"),
    ("escrow", "stored['entries'].append(['big', 'ada', -9900])", "money unreported"),
    ("escrow", "heard[2]['verdicts'] = []", "money unreported"),
    ("escrow", "del stored['entries'][2]", "money not moved"),
    ("escrow", "heard[0]['kind'] = 'cashout'", "money not moved"),
    ("escrow", "heard[0]['verdicts'][1]['ok'] = False", "verdicts differ"),
    ("escrow", "heard[1]['state'] = 'claimed'", "verdict missing"),
    ("escrow", "stored['balances']['ada'] += 1", "books wrong"),
    ("escrow", "stored['mismatches'] = ['off by one']", "books wrong"),
    ("modules", "heard['enabled'].clear()", "registry differs"),
    ("modules", "heard['enabled']['off'] = heard['enabled']['on']", "registry differs"),
    ("modules", "heard['enabled']['on']['config'] = {}", "registry differs"),
    ("modules", "stored['enabled'].clear()", "decision misrecorded"),
    ("files", "del heard['y/a']", "files differ"),
    ("files", "heard['y/a'] = 'two'", "files differ"),
    ("files", "heard['y/b'] = 'two'", "files differ"),
    ("files", "heard['shared/0.txt'] = 'ours'", "files differ"),
    ("files", "heard['shared/0 (sync-conflict 18).txt'] = 'ours'", "files differ"),
    ("files", "heard['.waybill/uploads/1'] = 'one'", "blob leaked"),
    ("files", "stored['blobs'] = ['1']", "blob leaked"),
    ("documents", "stored['logs']['d'].reverse()", "document logs differ"),
    ("documents", "heard['stored']['logs']['d'].pop()", "document logs differ"),
    ("documents", "stored['logs']['d'].append('admit 5')", "document logs differ"),
    ("documents", "stored['logs']['d'].append('reject 2')", "document logs differ"),
    ("documents", "stored['states']['admit 3'] = 'pending'", "envelope misanswered"),
    ("documents", "stored['judged'] *= 2", "envelope judged twice"),
    ("hosts", "heard['files'].clear()", "receipt differs"),
    ("hosts", "heard['messages'].append('b')", "receipt differs"),
]


def violations(name, doctoring=""):
    # Through JSON, as in a soak, so that no two parts are one object.
    record = json.loads(json.dumps(SOUND[name]))
    exec(doctoring, dict(record))
    [kind] = (kind for kind in KINDS if kind.name == name)
    return [violation.kind for violation in kind().check(**record)]


@pytest.mark.parametrize("name", [kind.name for kind in KINDS])
def test_a_sound_record_passes(name):
    assert violations(name) == []


@pytest.mark.parametrize(("name", "doctoring", "violation"), DOCTORED)
def test_a_doctored_record_is_found_out(name, doctoring, violation):
    assert violation in violations(name, doctoring)


def test_what_never_happened_is_a_violation():
    assert list(never_happened({"files": {"renames": 0, "writes": 3}})) == [("never happened", "files: renames")]
