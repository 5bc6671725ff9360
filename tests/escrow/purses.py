"""An application's own wallet. Its tables are plain SQL, so that the soak's project can have them too."""

from decimal import Decimal

from django.db import connection

from escrow import api
from outbox.core import sql


def create_tables(*names):
    sql.run("CREATE TABLE purse (name text PRIMARY KEY, cents bigint NOT NULL)")
    sql.run("CREATE TABLE purse_move (external_id text PRIMARY KEY, name text, cents bigint)")
    for name in names:
        sql.run("INSERT INTO purse VALUES (%s, 0)", [name])


def drop_tables():
    for table in ("purse", "purse_move"):
        sql.run(f"DROP TABLE {table}")


def put(name, units):
    """The application changes a balance without the ledger."""
    sql.run("UPDATE purse SET cents = %s WHERE name = %s", [units * 100, name])


def moves():
    return {external_id: (name, cents) for external_id, name, cents in sql.run("SELECT * FROM purse_move")}


class Purses:
    def move(self, account, amount, *, external_id, floor):
        assert connection.in_atomic_block
        after = self.read(account, sql.locking()) + amount
        if after < floor:
            raise api.InsufficientFunds
        sql.run("UPDATE purse SET cents = %s WHERE name = %s", [int(after * 100), account])
        sql.run("INSERT INTO purse_move VALUES (%s, %s, %s)", [external_id, account, int(amount * 100)])
        return after

    def balance(self, account):
        return self.read(account, "")

    def read(self, account, lock):
        for (cents,) in sql.run(f"SELECT cents FROM purse WHERE name = %s{lock}", [account]):
            return Decimal(cents) / 100
        raise api.UnknownAccount
