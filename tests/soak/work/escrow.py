"""Crossings and orders from a casino, beside the application's own credits and debits."""

import copy
import uuid
from collections import Counter, defaultdict
from decimal import Decimal

from django.conf import settings
from django.db.models.signals import post_migrate

from escrow import api, fakes, options, reconcile
from escrow.models import Crossing, Entry, Order
from tests.escrow import purses
from tests.soak.project import journal
from tests.soak.work.base import Violation, Work, differences

ACCOUNTS = [f"@player{number}:example.org" for number in range(8)]
# These keep their money in the application's own table, and the others in the built-in wallet.
PURSES = ACCOUNTS[::2]


class BothWallets:
    def of(self, account):
        return purses.Purses() if account in PURSES else api.LedgerWallet()

    def move(self, account, amount, **terms):
        return self.of(account).move(account, amount, **terms)

    def balance(self, account):
        return self.of(account).balance(account)


def open_purses(sender, **kwargs):
    if sender.label == "escrow":
        purses.create_tables(*PURSES)


class Escrow(Work):
    name = "escrow"
    jobs = ("escrow.poll", "escrow.orders", "outbox.drain")
    callers, pace, excused = 2, 1.0, (api.InsufficientFunds,)

    def install(self):
        settings.ESCROW = getattr(settings, "ESCROW", {}) | {"WALLET": f"{__name__}.BothWallets"}
        options.options.cache_clear()
        post_migrate.connect(open_purses)
        paths = {"pending_path": fakes.ORDERS_PENDING_PATH, "claim_path": fakes.ORDERS_CLAIM_PATH}
        api.order_handler("casino", **paths, accepts=["placed"], refusals=["bounced"], interval=2)(self.place)

    def place(self, ticket):
        try:
            ticket.debit(ticket.data["buyer"], ticket.data["price"])
        except api.InsufficientFunds:
            return api.Verdict("bounced")
        return api.Verdict("placed")

    def ask(self, rng):
        account, cents, name = rng.choice(ACCOUNTS), rng.randrange(1, 9000), new_guid(rng)
        amount, how = Decimal(cents) / 100, rng.choice(["credit", "credit", "credit", "debit", "hold", "transfer"])
        payee = rng.choice([other for other in ACCOUNTS if other != account])
        for _ in range(rng.choice([1, 2])):
            if how == "hold":
                api.capture(api.reserve(account, amount + 1, external_id=name, expires_in=86_400), amount)
            elif how == "transfer":
                api.transfer(account, payee, amount, external_id=name)
            else:
                getattr(api, how)(account, amount, external_id=name)
        journal.note(self.name, guid=name, account=account, cents=cents if how == "credit" else -cents)
        if how == "transfer":
            journal.note(self.name, guid=f"to {name}"[:36], account=payee, cents=cents)

    def owed(self):
        return [Crossing.objects.owed(), Crossing.objects.needing_attention(), Order.objects.owed()]

    def stored(self):
        entries = Entry.objects.filter(account__system=False)
        columns = ("transfer__external_id", "account__name", "cents", "transfer__payer__system")
        return {
            # A transfer between players has two entries, and the payee's is told apart.
            "entries": [
                [f"to {guid}" if cents > 0 and not from_system else guid, name, cents]
                for guid, name, cents, from_system in entries.values_list(*columns)
            ],
            "balances": {account: int(api.balance(account) * 100) for account in ACCOUNTS},
            "mismatches": list(reconcile.mismatches()),
        }

    def serve(self, soak):
        self.casino = fakes.Casino()
        self.receive(soak, "casino", self.casino)

    def stir(self, rng):
        casino, account, luck = self.casino, rng.choice(ACCOUNTS), rng.random()
        # Some are more than any account holds.
        amount = rng.randrange(1, 40) if rng.random() < 0.8 else 10**7
        if luck < 0.15 and unanswered(casino.crossings) < 20:
            casino.offer("buyin" if amount > 25 or luck < 0.05 else "cashout", account, amount, guid=new_guid(rng))
        elif 0.15 <= luck < 0.22 and unanswered(casino.orders) < 5:
            casino.order(guid=new_guid(rng), buyer=account, price=amount // 8 + 1)
        elif 0.22 <= luck < 0.27 and casino.verdicts:
            # The casino forgets an answer.
            guid = rng.choice(list(casino.verdicts))
            if row := casino.crossings.get(guid):
                casino.offer(row["kind"], row["matrix_user"], row["amount"], guid=guid)
            elif unanswered(casino.orders) < 8:
                casino.order(guid=guid)

    def heard(self):
        verdicts = copy.deepcopy(dict(self.casino.verdicts))
        rows = [*self.casino.crossings.values(), *self.casino.orders.values()]
        return [row | {"verdicts": verdicts.get(row["guid"], [])} for row in rows]

    def check(self, asked, stored, heard):
        wanted = {each["guid"]: [each["account"], each["cents"]] for each in asked}
        for row in heard:
            guid, verdicts = row["guid"], row["verdicts"]
            if is_waiting(row):
                yield Violation("verdict missing", str(row))
            if any(verdict != verdicts[0] for verdict in verdicts):
                yield Violation("verdicts differ", str(verdicts))
            if is_accepted(row):
                units = -row["price"] if "price" in row else row["amount"] * (-1 if row["kind"] == "buyin" else 1)
                wanted[guid] = [row.get("buyer") or row["matrix_user"], 100 * units]

        moved = defaultdict(list)
        for external_id, *move in stored["entries"]:
            # An order's transfers have a number after its guid.
            moved[external_id[:36]].append(move)
        for guid in sorted(wanted.keys() | moved.keys()):
            if len(moved[guid]) > 1:
                yield Violation("money moved twice", f"{guid} moved {moved[guid]}")
            elif guid not in wanted:
                yield Violation("money unreported", f"{guid} moved {moved[guid]}")
            elif moved[guid] != [wanted[guid]]:
                yield Violation("money not moved", f"{guid} should have moved {wanted[guid]}, not {moved[guid]}")

        balances = Counter()
        for account, cents in wanted.values():
            balances[account] += cents
        stored_cents = {account: cents for account, cents in stored["balances"].items() if cents}
        # The plus drops a balance below zero, which no account may have.
        yield from (
            Violation("books wrong", line) for line in [*differences(+balances, stored_cents), *stored["mismatches"]]
        )

    def count(self, asked, stored, heard):
        answered = [row for row in heard if row["verdicts"]]
        outcomes = Counter(("price" in row, is_accepted(row)) for row in answered)
        return {
            "crossings settled": outcomes[False, True],
            "orders placed": outcomes[True, True],
            "refused": outcomes[False, False] + outcomes[True, False],
            "repeated verdicts": sum(len(row["verdicts"]) - 1 for row in answered),
            "own transfers": len(asked),
            "rollbacks": stored["undone"],
        }


def is_waiting(row):
    return row.get("state", row.get("status")) in {"pending", "claimed"}


def unanswered(rows):
    return sum(map(is_waiting, rows.values()))


def is_accepted(row):
    return any(verdict.get("ok") or verdict.get("status") == "placed" for verdict in row["verdicts"][:1])


def new_guid(rng):
    return str(uuid.UUID(int=rng.getrandbits(128)))
