"""`escrow recover` from the remote's whole record."""

import io

import pytest
from django.core.management import CommandError

from escrow import api, records
from escrow.errors import InvalidRecord
from escrow.models import Transfer
from outbox.testing import drain
from tests.support.helpers import command

HEADING = "guid,kind,matrix_user,amount,state\n"


@pytest.fixture
def recover(casino, tmp_path):
    def recover(text, *flags, out=None):
        (tmp_path / "record").write_text(text)
        return command("escrow", "recover", "casino", "--file", tmp_path / "record", "--reason", "r", *flags, out=out)

    return recover


@pytest.mark.parametrize(
    "text",
    [
        f"{HEADING}a,cashout,@ada,1250,settled\nb,gift,,-1,refused\n",
        "\ufeffCrossings of May;;;;\r\n\r\nGUID;Kind;Matrix User;Amount;Status;\r\n"
        "a;Cash-out; @ada ;1.250,00;Settled;\r\n;;;;\r\nb;buyin;@ada;1,5;REJECTED;\r\n",
        'sep=,\r"ok","account","amount","kind","guid"\rTRUE,"\'@ada","1,250.00",cashout,a\rFALSE,x,1,buyin,b',
        "guid\tkind\tplayer\tamount\tstate\n" + "a\tcashout\t@ada\t1\xa0250\tfunded\n" * 2 + "b\t\t\t\tdeclined\n",
        '\ufeff{"guid":"a","kind":"cashout","matrix_user":"@ada","amount":1250.0,"ok":true}\r\n\r\n'
        '{"guid":"b","kind":null,"matrix_user":"","amount":0,"ok":false}',
    ],
    ids=["plain", "German spreadsheet", "quoted", "tabs", "JSON Lines"],
)
def test_a_record_reads_the_same_however_it_was_saved(text):
    read = [(line.guid, line.state, str(line.terms)) for line in records.read(text)]
    assert read == [("a", "settled", "cashout of 1250.00 for @ada"), ("b", "refused", "None")]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "names a column guid"),
        (HEADING, "lists no crossings"),
        ("guid;kind;amount\n", "no column named account"),
        ("guid,kind,user,account,amount\n", "both 'user' and 'account'"),
        (f'{HEADING}a,buyin,ada,"1,250",settled', "Line 2: The amount 1,250 has two readings"),
        (f"{HEADING}a,buyin,ada,1.000,settled", "two readings"),
        (f"{HEADING}a,buyin,ada,40,00,settled", "6 values, but there are 5 columns"),
        (f"{HEADING}a,buyin,ada,4", "4 values"),
        (f"{HEADING}a,buyin,ada,1.5,settled", "whole units"),
        (f"{HEADING}a,buyin,ada,-5,settled", "above zero"),
        (f"{HEADING}a,buyin,ada,1.2.3,settled", "must be a number"),
        (f"{HEADING}a,buyin,ada,5,", "The state must be"),
        (f"{HEADING}a,cashout,ada,5,-1", "The state must be"),
        ("guid,kind,user,amount,paid\na,buyin,ada,5,TRUE\nb,cashout,ada,5,FALSE", "Line 3: The column 'paid' says"),
        ('{"guid":"a","kind":"cashout","user":"ada","amount":5,"verdict":"refused"}', "Name it state"),
        (f"{HEADING}a,gift,ada,5,settled", "The kind must be"),
        (f"{HEADING},,Total,5,", "guid is empty"),
        (f"{HEADING}1.23457E+17,buyin,ada,5,settled", "rounded the guid"),
        (f"{HEADING}a,buyin,ada,5,settled\na,buyin,ada,6,settled", "Lines 2 and 3"),
        ('guid,kind,user,amount,note\na,buyin,ada,5,"oops\nb,buyin,ada,5,\n', "quotation mark"),
        (f"{HEADING}{'a' * 200_000}", "is not CSV"),
        ('{"guid": "a",\n"kind": "buyin"}', "Line 1 is not a whole JSON object"),
        ('{"a":' + "[" * 100_000, "not a whole JSON object"),
    ],
    ids=lambda value: value[:30] if "\n" not in value else "",
)
def test_a_record_that_is_unclear_is_refused_by_cause(text, cause):
    with pytest.raises(InvalidRecord, match=cause):
        records.read(text)


def test_it_shows_what_differs_and_books_once_on_confirmation(casino, recover, monkeypatch):
    casino.offer("cashout", "ada", 5, guid="kept"), casino.offer("cashout", "ada", 1, guid="older")
    drain()
    text = f"{HEADING}kept,cashout,ada,5,ok\nlost,buyin,ada,40,ok\nnew,cashout,bob,3,ok\nx,buyin,bob,1,pending"
    with pytest.raises(CommandError, match="Nothing was booked"):
        recover(text, out=(out := io.StringIO()))
    said = [" ".join(line.split()) for line in out.getvalue().splitlines()]
    assert {"3 lost buyin ada 40.00", "ada 6.00 -34.00 in debt", "bob 0.00 3.00 new account"} < set(said)
    assert "not in the file: 1. They stay so. The newest: older." in said[-1]
    assert ("2 would be booked" in recover(text, "--dry-run", "--yes"), Transfer.objects.count()) == (True, 2)

    monkeypatch.setattr("sys.stdin", type("Terminal", (io.StringIO,), {"isatty": lambda self: True})("no\nYes\n"))
    with pytest.raises(CommandError, match="Nothing was booked"):
        recover(text)
    assert ("Booked: 2." in recover(text), "nothing to book" in recover(text)) == (True, True)
    casino.offer("buyin", "ada", 40, guid="lost")
    drain()
    assert (api.balance("ada"), api.balance("bob"), casino.verdicts["lost"][-1]["ok"]) == (-34, 3, True)


def test_what_booking_cannot_mend_is_named_and_the_rest_is_booked(casino, host_wallet, settings, recover):
    settings.ESCROW |= {"REVIEW_ABOVE": 100}
    for guid, kind, amount in [("a", "buyin", 5), ("b", "cashout", 5), ("c", "cashout", 6), ("d", "cashout", 500)]:
        casino.offer(kind, "ada", amount, guid=guid)
    drain()
    rows = ["a,buyin,ada,5,ok", "b,,,,no", "c,cashout,ada,7,ok", "d,,,,no", "e,cashout,adda,1,ok", "f,cashout,bob,9,ok"]
    with pytest.raises(CommandError, match="left for you to settle: 5"):
        recover(HEADING + "\n".join(rows), "--yes", out=(out := io.StringIO()))
    for said in ("'a' is already refused", "is settled here", "cashout of 6.00", "undecided here", "named 'adda'"):
        assert said in out.getvalue()
    assert (api.balance("ada"), api.balance("bob")) == (11, 9)


def test_a_guid_that_an_export_put_in_capitals_is_not_booked_again(casino, recover):
    casino.offer("cashout", "ada", 5, guid="7d9f")
    drain()
    with pytest.raises(CommandError, match="'7D9F' is '7d9f' here"):
        recover(f"{HEADING}LOST,cashout,ada,1,settled\n7D9F,cashout,ada,5,settled", "--yes")
    with pytest.raises(api.InvalidTransfer, match="letter case"):
        api.recover("casino", "7D9F", kind="cashout", account="ada", amount=5, actor="root", reason="r")
    assert "EVERY line is taken as settled" in recover("guid,kind,user,amount\n7D9F,cashout,bob,2", "--yes")
    assert (api.balance("ada"), api.balance("bob")) == (5, 2)


@pytest.mark.parametrize(("ours", "saved"), [("000123", "123"), ("123456789012345678", "123456789012345000")])
def test_a_guid_that_a_spreadsheet_took_for_a_number_is_not_booked_again(casino, recover, ours, saved):
    casino.offer("cashout", "ada", 5, guid=ours)
    drain()
    with pytest.raises(CommandError, match=f"Line 2: The guid '{saved}' is '{ours}' here"):
        recover(f"{HEADING}{saved},cashout,ada,5,settled", "--yes")
    assert "Booked: 1." in recover(f"{HEADING}{ours},cashout,ada,5,settled\n{saved},cashout,ada,2,settled", "--yes")
    assert api.balance("ada") == 7


def test_one_that_is_settled_here_and_ended_unpaid_there_is_a_difference(casino, recover):
    for guid in "abc":
        casino.offer("cashout", "ada", 5, guid=guid)
    drain()
    with pytest.raises(CommandError, match="left for you to settle: 2"):
        recover(f"{HEADING}a,cashout,ada,5,expired\nb,cashout,ada,5,cancelled\nc,cashout,ada,5,claimed")
