from decimal import Decimal, InvalidOperation
from typing import Any

from django.core.management.base import CommandError, CommandParser

from escrow import api
from escrow.models import Account, Crossing
from escrow.reconcile import mismatches
from outbox.management.subcommands import Subcommands, actor, add_subcommand


class Command(Subcommands):
    help = "Check and steer the ledger and its crossings."

    def add_arguments(self, parser: CommandParser) -> None:
        group = parser.add_subparsers(required=True, metavar="subcommand")
        add_subcommand(group, "reconcile", reconcile)
        add_subcommand(group, "balance", balance).add_argument("account", nargs="?")

        correction = add_subcommand(group, "correct", correct)
        correction.add_argument("account")
        correction.add_argument("amount", help="as 12.50, or -12.50 to take it away")
        correction.add_argument("--id", required=True, dest="external_id", help="makes a repeat change nothing")
        correction.add_argument("--reason", required=True, help="for the statement and the audit log")
        correction.add_argument("--debt", action="store_true", help="let it leave the account below zero")

        for name, run in (("approve", approve), ("decline", decline), ("abandon", abandon)):
            review = add_subcommand(group, name, run)
            review.add_argument("remote")
            review.add_argument("guid")
            review.add_argument("--reason", default="", required=run is abandon, help="for the audit log")


def reconcile(command: Subcommands, **options: Any) -> None:
    """Check balances, transfers and verdicts against each other. Exits 1 on any mismatch."""
    count = 0
    for mismatch in mismatches():
        command.stdout.write(mismatch)
        count += 1
    if count:
        raise CommandError(f"Mismatches: {count}.")
    command.stdout.write("The books agree.")


def balance(command: Subcommands, *, account: str | None, **options: Any) -> None:
    """Show an account's balance, or every one."""
    if account is not None:
        command.stdout.write(str(api.balance(account.strip())))
    else:
        command.table(
            ["ACCOUNT", "BALANCE"], [[row, row.balance] for row in Account.objects.order_by("-system", "name")]
        )


def correct(command: Subcommands, *, account: str, amount: str, external_id: str, **options: Any) -> None:
    """Post an audited correction."""
    try:
        value = Decimal(amount)
    except InvalidOperation:
        raise CommandError(f"Write the amount as 1234.50, not {amount!r}.") from None
    transfer = api.correct(
        account.strip(), value, external_id=external_id, actor=actor(), reason=options["reason"], debt=options["debt"]
    )
    command.stdout.write(f"{account.strip()} held {transfer.balance_after} after it.")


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
    crossing = Crossing.objects.filter(remote__name=remote, guid=guid.strip()).first()
    if crossing is None:
        raise CommandError(f"{remote!r} has offered no crossing {guid!r}.")
    return crossing
