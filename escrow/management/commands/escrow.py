from argparse import ArgumentParser, ArgumentTypeError
from decimal import Decimal
from typing import Any

from django.core.management.base import CommandError

from escrow import api, wallets
from escrow.crossings import Terms
from escrow.management.recover_command import recover
from escrow.models import Account, Crossing
from escrow.models.offers import in_any_case
from escrow.options import options as escrow_options
from escrow.reconcile import mismatches
from escrow.values import read_amount
from outbox.core.parsing import trimmed
from outbox.management import arguments
from outbox.management.subcommands import Group, Subcommands, actor, shown
from outbox.remotes.lookup import get_row


class Command(Subcommands):
    help = "Check and correct the ledger, and review crossings."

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

        for run in (approve, decline, abandon):
            parser = group.add(run.__name__, run)
            arguments.add_remote(parser)
            parser.add_argument("guid", type=trimmed, metavar="GUID", help="the crossing's id at the remote")
            if run is approve:
                text = "even if its terms have changed, or its guid was decided under another remote"
                parser.add_argument("--anyway", action="store_true", help=text)
            arguments.add_reason(parser, required=run is abandon)

        parser = group.add("recover", recover)
        arguments.add_remote(parser)
        text = "as the remote has it"
        parser.add_argument("guid", nargs="?", type=trimmed, metavar="GUID", help="one crossing's id at the remote")
        parser.add_argument("kind", nargs="?", type=arguments.word, choices=["buyin", "cashout"], help=text)
        _add_account(parser, nargs="?")
        parser.add_argument("amount", nargs="?", type=_amount, metavar="AMOUNT", help=text)
        parser.add_argument("--file", metavar="FILE", help="the remote's whole record, as CSV or JSON Lines")
        parser.add_argument("--yes", action="store_true", help="book what the file adds without asking")
        arguments.add_dry_run(parser)
        arguments.add_reason(parser, required=True)


def _add_account(parser: ArgumentParser, **options: Any) -> None:
    parser.add_argument("account", type=trimmed, metavar="ACCOUNT", help="the account's name", **options)


def _amount(text: str) -> Decimal:
    try:
        return read_amount(text)
    except api.InvalidTransfer as error:
        raise ArgumentTypeError(str(error)) from None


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
    rows = Account.objects.filter(part_of=None).order_by("-system", "name")
    if account is None:
        listed = [[str(row), wallets.balance_of(row)] for row in rows]
    elif escrow_options().wallet or rows.filter(system=False, name=account).exists():
        listed = [[account, api.balance(account)]]
    else:
        raise CommandError(f"There is no account named {account!r}. Letter case counts.")
    if account is None or as_json:
        command.table(["account", "balance"], listed, as_json=as_json)
    else:
        command.stdout.write(str(listed[0][1]))


def correct(command: Subcommands, *, account: str, amount: Decimal, external_id: str, **options: Any) -> None:
    """Post an audited correction."""
    transfer = api.correct(
        account, amount, external_id=external_id, actor=actor(), reason=options["reason"], debt=options["debt"]
    )
    command.stdout.write(f"The balance of {account} after it was {transfer.balance_after}.")


def approve(command: Subcommands, *, anyway: bool, **options: Any) -> None:
    """Approve a crossing that is waiting for review."""
    crossing = _crossing(**options)
    # Both can happen after an approval, so someone who repeats the command may not know of them.
    if crossing.state == Crossing.State.REVIEW and not anyway:
        if original := crossing.original:
            said = f"Its guid is already {original.state} under {original.remote}, as a {Terms.of(original)}."
            raise CommandError(shown(f"{said} If this {Terms.of(crossing)} is another crossing, add --anyway."))
        if crossing.held_for == Crossing.ReviewReason.TERMS:
            raise CommandError(shown(f"It is now a {Terms.of(crossing)}. To approve that, add --anyway."))
    _review(api.approve, crossing, options["reason"])
    command.stdout.write(shown(f"Approved a {Terms.of(crossing)}. It is settled once the remote has confirmed it."))


def decline(command: Subcommands, **options: Any) -> None:
    """Decline a crossing that is waiting for review."""
    crossing = _crossing(**options)
    _review(api.decline, crossing, options["reason"])
    repeated = " It is a duplicate, so the remote is told the first verdict again." if crossing.is_duplicate else ""
    command.stdout.write(f"Declined.{repeated}")


def abandon(command: Subcommands, *, reason: str, **options: Any) -> None:
    """Discard the parked verdict of a crossing that the remote has dropped."""
    if not api.abandon_verdict(_crossing(**options), actor=actor(), reason=reason):
        raise CommandError("It has no parked verdict.")
    command.stdout.write("Abandoned. The decision stands.")


def _review(decide: Any, crossing: Crossing, reason: str) -> None:
    done = decide(crossing, actor=actor(), reason=reason)
    crossing.refresh_from_db(fields=["state"])
    if not done and crossing.state == Crossing.State.REVIEW:
        raise CommandError("Its terms have changed, or its guid was decided under another remote. Review it again.")
    if not done:
        raise CommandError(f"It is not waiting for review: it is {crossing.state}.")


def _crossing(*, remote: str, guid: str, **options: Any) -> Crossing:
    source = get_row(remote)
    alike = [row for row in Crossing.objects.filter(in_any_case("guid", guid)) if row.remote_id == source.pk]
    found = [row for row in alike if row.guid == guid] or alike
    if len(found) != 1:
        others = f" These differ from it only in letter case: {shown([row.guid for row in found])}." if found else ""
        raise CommandError(f"{remote!r} has offered no crossing {guid!r}.{others}")
    return found[0]
