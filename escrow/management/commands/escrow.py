import re
from argparse import ArgumentParser, ArgumentTypeError
from decimal import Decimal
from typing import Any

from django.core.management.base import CommandError

from escrow import api
from escrow.models import Account, Crossing
from escrow.reconcile import mismatches
from outbox.cleaning import trimmed
from outbox.management import arguments
from outbox.management.subcommands import Group, Subcommands, actor, shown
from outbox.remotes.lookup import get_row


class Command(Subcommands):
    help = "Check and steer the ledger and its crossings."

    def add_subcommands(self, group: Group) -> None:
        group.add("reconcile", reconcile)
        parser = group.add("balance", balance)
        _add_account(parser, nargs="?")
        arguments.add_json(parser)

        parser = group.add("correct", correct)
        _add_account(parser)
        parser.add_argument("amount", type=_amount, metavar="AMOUNT", help="as 12.50, or -12.50 to take it away")
        parser.add_argument(
            "--external-id", type=trimmed, required=True, metavar="ID", help="makes a repeat change nothing"
        )
        parser.add_argument("--debt", action="store_true", help="let it leave the account below zero")
        arguments.add_reason(parser, required=True)

        for run in (approve, decline, abandon, recover):
            parser = group.add(run.__name__, run)
            arguments.add_remote(parser)
            parser.add_argument("guid", type=trimmed, metavar="GUID", help="the crossing's id at the remote")
            if run is recover:
                kinds = ["buyin", "cashout"]
                parser.add_argument("kind", type=arguments.word, choices=kinds, help="as the remote has it")
                _add_account(parser)
                parser.add_argument("amount", type=_amount, metavar="AMOUNT", help="as the remote has it")
            arguments.add_reason(parser, required=run in (abandon, recover))


def _add_account(parser: ArgumentParser, **options: Any) -> None:
    parser.add_argument("account", type=trimmed, metavar="ACCOUNT", help="the account's name", **options)


def _amount(text: str) -> Decimal:
    # To many people 1.000 is a thousand.
    if not re.fullmatch(r"[+-]?([0-9]+|[0-9]*\.[0-9]{1,2})", trimmed(text)):
        raise ArgumentTypeError(f"write it as 1234.50, with two decimals at most, not {text!r}")
    return Decimal(trimmed(text))


def reconcile(command: Subcommands, **options: Any) -> None:
    """Check balances, transfers and verdicts against each other. Exits 1 on any mismatch."""
    count = 0
    for mismatch in mismatches():
        command.stdout.write(shown(mismatch))
        count += 1
    if count:
        raise CommandError(f"Mismatches: {count}.")
    command.stdout.write("The books agree.")


def balance(command: Subcommands, *, account: str | None, as_json: bool, **options: Any) -> None:
    """Show an account's balance, or every one."""
    rows = Account.objects.order_by("-system", "name")
    if account is not None and not (rows := rows.filter(system=False, name=account)):
        raise CommandError(f"There is no account named {account!r}. Letter case counts.")
    if account is None or as_json:
        command.table(["account", "balance"], [[str(row), row.balance] for row in rows], as_json=as_json)
    else:
        command.stdout.write(str(rows[0].balance))


def correct(command: Subcommands, *, account: str, amount: Decimal, external_id: str, **options: Any) -> None:
    """Post an audited correction."""
    transfer = api.correct(
        account, amount, external_id=external_id, actor=actor(), reason=options["reason"], debt=options["debt"]
    )
    command.stdout.write(f"{account} held {transfer.balance_after} after it.")


def recover(command: Subcommands, *, remote: str, guid: str, **options: Any) -> None:
    """After a restore, book a crossing that the remote has settled and this database has forgotten."""
    terms = {name: options[name] for name in ("kind", "account", "amount", "reason")}
    done = api.recover(remote, guid, actor=actor(), **terms)
    command.stdout.write("Recovered." if done else "It was settled already. Nothing moved.")


def approve(command: Subcommands, *, reason: str, **options: Any) -> None:
    """Approve a crossing that is waiting for review."""
    _review(api.approve, reason=reason, **options)
    command.stdout.write("Approved. It is settled once the remote has confirmed it.")


def decline(command: Subcommands, *, reason: str, **options: Any) -> None:
    """Decline a crossing that is waiting for review."""
    _review(api.decline, reason=reason, **options)
    command.stdout.write("Declined.")


def abandon(command: Subcommands, *, reason: str, **options: Any) -> None:
    """Stop owing the parked verdict of a crossing that the remote has dropped."""
    if not api.abandon_verdict(_crossing(**options), actor=actor(), reason=reason):
        raise CommandError("It has no parked verdict.")
    command.stdout.write("Abandoned. The decision stands.")


def _review(decide: Any, *, reason: str, **options: Any) -> None:
    crossing = _crossing(**options)
    if not decide(crossing, actor=actor(), reason=reason):
        raise CommandError(f"It is not waiting for review: it is {crossing.state}.")


def _crossing(*, remote: str, guid: str, **options: Any) -> Crossing:
    crossing = Crossing.objects.filter(remote=get_row(remote), guid=guid).first()
    if crossing is None:
        raise CommandError(f"{remote!r} has offered no crossing {guid!r}.")
    return crossing
