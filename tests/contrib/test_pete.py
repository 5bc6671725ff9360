from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from outbox import api
from outbox.contrib import pete
from outbox.models import Message

FACT = pete.Fact(guid="death:t1:60", event_type="death", tier="priority", actors=["Mira"], occurred_at=60)
IDLE = pete.Adventurer(token="t1", name="Mira", level=0, status="idle")
DETAIL = pete.Detail(hp_current=0, hp_max=9, armor_class=12, abilities=[10] * 6, modifiers=[0] * 6)
TIER = pete.Tier(key="grunt", display="Grunt", fee=40, signed_fee=50)
RING = pete.Item(name="Ring", type="ring", tier=1, value=0)


@pytest.fixture
def site(transactional_db, receiver, declare):
    declare("pete", URL=receiver.url, TOKEN="t")
    return receiver


def test_a_fact_is_sent_once_for_its_guid_without_its_empty_members(site):
    at = datetime.fromtimestamp(60.9, UTC)
    fact = replace(FACT, guid=pete.guid("death", "t1", at), occurred_at=at, subject="Mira", level=3, no_push=True)
    assert pete.emit_fact(fact) == pete.emit_fact(fact) == Message.objects.get(key="death:t1:60")
    api.flush()
    [request] = site.requests
    assert (request.path, request.body) == (
        "/api/ingest/adventure",
        b'{"guid":"death:t1:60","event_type":"death","tier":"priority","actors":["Mira"],'
        b'"subject":"Mira","level":3,"occurred_at":60,"no_push":true}',
    )


def test_a_roster_keeps_required_zeros_and_sends_money_as_numbers(site):
    gear = [pete.Gear(slot="hand", name="Axe", tier=0, condition=0)]
    roster = pete.Roster(
        snapshot_at=60,
        adventurers=[IDLE, replace(IDLE, status="expedition", day=2, detail=replace(DETAIL, gear=gear))],
        balances=[pete.Balance(username="mira", euro=Decimal("12.50"))],
        tiers=[pete.Tier(key="grunt", display="Grunt", fee=40, signed_fee=50)],
    )
    assert pete.push_roster(roster)
    assert pete.push_roster(pete.Roster(snapshot_at=0, adventurers=[]))
    idle = {"token": "t1", "name": "Mira", "level": 0, "status": "idle"}
    detail = {"hp_current": 0, "hp_max": 9, "armor_class": 12, "abilities": [10] * 6, "modifiers": [0] * 6}
    detail["gear"] = [{"slot": "hand", "name": "Axe", "tier": 0, "condition": 0}]
    assert {request.path for request in site.requests} == {"/api/ingest/roster"}
    assert [request.json() for request in site.requests] == [
        {
            "snapshot_at": 60,
            "adventurers": [idle, idle | {"status": "expedition", "day": 2, "detail": detail}],
            "balances": [{"username": "mira", "euro": 12.5}],
            "tiers": [{"key": "grunt", "display": "Grunt", "fee": 40, "signed_fee": 50}],
        },
        {"snapshot_at": 0, "adventurers": []},
    ]


@pytest.mark.parametrize("amount", [100, 100.0, Decimal("100.00"), Decimal("1E+2"), Decimal(2**53 + 1)], ids=repr)
def test_integer_fields_go_out_as_integers(site, amount):
    tier, house = replace(TIER, fee=amount, signed_fee=amount), pete.House(tier=1, loan_balance=amount, rate=0.5)
    player = pete.Player(localpart="mira", token="t1", vault=[replace(RING, value=amount)], house=house)
    assert pete.push_roster(pete.Roster(snapshot_at=60, adventurers=[], tiers=[tier]))
    assert pete.push_details(pete.Details(snapshot_at=60, players=[player]))
    roster, details = (request.body.decode() for request in site.requests)
    assert f'"fee":{int(amount)},"signed_fee":{int(amount)}}}' in roster
    assert f'"value":{int(amount)}}}' in details
    assert f'"loan_balance":{int(amount)},"rate":0.5}}' in details


@pytest.mark.parametrize("guid", ["siege_start:7", "departure:t1:crypt:60", "milestone:t1:first-blood"])
def test_a_guid_needs_only_its_event_type_and_an_id(site, guid):
    pete.emit_fact(replace(FACT, guid=guid, event_type=guid.partition(":")[0]))
    api.flush()
    assert [request.json()["guid"] for request in site.requests] == [guid]


def test_details_go_on_their_own_without_internal_skill_sources(site):
    ring = pete.Item(name="Ring", type="ring", tier=1, value=0, skill_source="magic_item:ring")
    player = pete.Player(
        localpart="mira",
        token="t1",
        inventory=[ring, replace(ring, skill_source="mining", desc="from @zed:example.org")],
        house=pete.House(tier=0),
        pets=[pete.Pet(type="cat", name="Tom", level=1)],
    )
    details = pete.Details(snapshot_at=60, players=[player])
    with pytest.raises(api.InvalidMessage, match="Expected a Roster"):
        pete.push_roster(details)
    assert pete.push_details(details)
    [request] = site.requests
    item = {"name": "Ring", "type": "ring", "tier": 1, "value": 0}
    assert (request.path, request.json()["players"]) == (
        "/api/ingest/detail",
        [
            {
                "localpart": "mira",
                "token": "t1",
                "inventory": [item, item | {"skill_source": "mining", "desc": "from @zed:example.org"}],
                "house": {"tier": 0},
                "pets": [{"type": "cat", "name": "Tom", "level": 1}],
            }
        ],
    )


@pytest.mark.parametrize(
    ("value", "changes", "cause"),
    [
        (FACT, {"actors": ["@mira:example.org"]}, "Fact.actors is public"),
        (FACT, {"outcome": "slain by (@Zed:example.org)"}, "Matrix handle"),
        (FACT, {"guid": "death:@mira:example.org:60"}, "Matrix handle"),
        (IDLE, {"token": "user_@mira:[::1]"}, "Matrix handle"),
        (IDLE, {"name": "Sir@mira:example.org"}, "Matrix handle"),
        (DETAIL, {"room": "@mira:example.org's den"}, "Matrix handle"),
        (FACT, {"guid": "birth:t1:60"}, "must be 'death:' followed by"),
        (FACT, {"guid": "death:"}, "must be 'death:' followed by"),
        (TIER, {"fee": Decimal("99.99")}, "Tier.fee must be a whole number, not 99.99"),
        (TIER, {"signed_fee": 0.5}, "Tier.signed_fee must be a whole number"),
        (RING, {"value": Decimal("1.0000000000000000000000000000001")}, "Item.value must be a whole number"),
        (RING, {"value": 1e19}, "Item.value must fit in 64 bits"),
        (FACT, {"count": 2**63}, "Fact.count must fit in 64 bits"),
        (pete.House(tier=1), {"loan_balance": -0.01}, "House.loan_balance must be a whole number"),
        (IDLE, {"name": "@mira:10.0.0.1"}, "Matrix handle"),
        (FACT, {"tier": "urgent"}, "'priority' or 'bulletin'"),
        (FACT, {"actors": "Mira"}, "a list of str"),
        (FACT, {"level": True}, "must be int"),
        (IDLE, {"detail": {}}, "must be Detail"),
        (DETAIL, {"abilities": [1] * 5}, "six numbers"),
        (pete.House(tier=1), {"rate": float("nan")}, "House.rate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_value_that_breaks_the_contract_is_refused(value, changes, cause):
    with pytest.raises(api.InvalidMessage, match=cause):
        replace(value, **changes)


def test_a_checked_value_cannot_be_changed_through_its_list():
    actors = ["Mira @ home: raid @20:00."]
    fact = replace(FACT, actors=actors)
    actors.append("@zed:example.org")
    assert fact.to_json()["actors"] == ["Mira @ home: raid @20:00."]


def test_nothing_is_sent_while_pete_is_not_set_up(db):
    assert (pete.emit_fact(FACT), pete.push_roster(pete.Roster(snapshot_at=0, adventurers=[]))) == (None, False)
