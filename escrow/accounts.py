"""Finding, opening and locking accounts.

An ordinary account is locked by whoever changes it. A system account is the other side of many unrelated transfers, so
its balance is spread over parts, and each open transaction changes a part of its own.
"""

from typing import Any

from escrow import locks
from escrow.errors import InvalidTransfer
from escrow.models import Account
from escrow.values import MAX_BALANCE_CENTS, checked_name
from outbox.core import db, sql
from outbox.models import Remote

# The other side of `credit` and `debit`.
OUTSIDE = "outside"
_SCOPES = {Account.Purpose.CHIPS.value: "crossing", Account.Purpose.ORDERS.value: "order"}
_NAMED = 'WHERE name = %s AND "system" = %s'


def lock_existing(name: str) -> Account | None:
    return next(iter(sql.take(Account, _NAMED, [name, False], wait=True)), None)


def lock(*names: str) -> dict[str, Account]:
    """Lock ordinary accounts in the order of their names, and open those that are new."""
    rows = Account.objects.select_for_update(no_key=True)
    ordered = sorted({checked_name(name, "account") for name in names})
    return {name: lock_existing(name) or rows.get_or_create(name=name, system=False)[0] for name in ordered}


def lock_accounts(*accounts: str) -> None:
    """Lock accounts until the caller's transaction ends, in an order that cannot deadlock with another such call."""
    if not db.in_transaction():
        raise InvalidTransfer("Accounts can be locked only inside a transaction.")
    lock(*accounts)


def outside() -> Account:
    found = sql.select(Account, _NAMED, [OUTSIDE, True])
    return found[0] if found else Account.objects.get_or_create(name=OUTSIDE, system=True)[0]


def of_remote(remote: Remote, purpose: str) -> Account:
    if found := sql.select(Account, "WHERE remote_id = %s AND purpose = %s", [remote.pk, str(purpose)]):
        return found[0]
    name = f"{purpose}:{remote.name}"
    if Account.objects.filter(name=name, system=True).exists():
        # It belongs to a remote that once had this name. No remote's name has a "#", and a scope has limited length.
        name = f"{name[:50]}#{remote.pk}"
    return Account.objects.get_or_create(remote=remote, purpose=purpose, defaults={"name": name, "system": True})[0]


def scope_of(account: Account) -> str:
    """The scope of the transfers of a remote's account."""
    return _SCOPES[account.purpose] + account.name.removeprefix(account.purpose)


def chips() -> dict[int, int]:
    """Each remote's settled buy-ins less its settled cash-outs, in cents, by its primary key."""
    # The range lets the query use the index of remotes' accounts.
    rows = sql.run(
        """SELECT remote_id, cents + (SELECT COALESCE(SUM(p.cents), 0) FROM escrow_account p WHERE p.part_of_id = a.id)
        FROM escrow_account a WHERE remote_id > 0 AND purpose = %s""",
        [Account.Purpose.CHIPS.value],
    )
    return {pk: int(cents) for pk, cents in rows}


def add_to_system(account: Account, cents: int) -> None:
    """Change a system account's balance without waiting for any other transaction."""
    if number := locks.free_part(account.pk):
        name = f"{account.name} part {number}"
        account = Account.objects.get_or_create(name=name, system=True, part_of=account)[0]
    check_limit(account.cents + cents)
    sql.do("UPDATE escrow_account SET cents = cents + %s WHERE id = %s", [cents, account.pk])


def check_limit(cents: int) -> None:
    if abs(cents) > MAX_BALANCE_CENTS:
        raise InvalidTransfer("The amount is too large: a balance would pass its limit.")


def replace_outside(instance: Account, raw: bool, using: str, **kwargs: Any) -> None:
    """Delete the unused OUTSIDE account that `migrate` created, when `loaddata` brings one with another key."""
    if raw and instance.system and instance.name == OUTSIDE:
        Account.objects.using(using).filter(name=OUTSIDE, system=True, entries=None).exclude(pk=instance.pk).delete()
