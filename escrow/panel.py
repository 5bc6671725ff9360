"""The overview's panels for crossings and orders. These rows record money, so retention never deletes them."""

from django.db.models import Q, QuerySet
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from escrow.crossings import Terms, why_held
from escrow.kinds.polls import CrossingPolls, OrderPolls
from escrow.models import Account, BadRow, Crossing, Feed, Order, Transfer
from outbox.core.english import gettext_noop, translated
from outbox.engine.kinds import Kind
from outbox.models import Remote
from outbox.monitoring.panels import Lookup, Panel, Trouble
from outbox.remotes.health import Breaker, breakers_of

_REVIEW = Q(state=Crossing.State.REVIEW)


def _unflagged() -> QuerySet[Crossing]:
    return Crossing.objects.needing_attention().filter(flag="").exclude(_REVIEW)


def _failing_polls() -> QuerySet[Feed]:
    """A poll whose own breaker is open is left out, because the remote's alert then reports it."""
    failing = Feed.objects.exclude(last_error="").filter(remote__mode="active").select_related("remote")
    reported = [feed.pk for feed in failing for kind in (CrossingPolls(), OrderPolls()) if _is_down(kind, feed)]
    return failing.exclude(pk__in=reported)


def _is_down(kind: Kind[Feed], feed: Feed) -> bool:
    return kind.owns(feed) and breakers_of(feed.remote.breakers).get(kind.name, Breaker()).is_open


def _why_unheard(crossing: Crossing) -> str:
    moved = gettext("Money has moved.") if crossing.transfer_id else gettext("No money has moved.")
    return f"{moved} {translated(crossing.message.last_error) if crossing.message else ''}".strip()


def _holding(remote: Remote) -> str:
    chips = Account.objects.filter(remote=remote, purpose=Account.Purpose.CHIPS).first()
    return (
        gettext_noop("it holds money: the balance of {chips} is {balance}", chips=chips, balance=chips.balance)
        if chips and chips.balance
        else ""
    )


CROSSINGS = Panel(
    name="crossings",
    title=_("Crossings"),
    model=Crossing,
    owed=Crossing.objects.owed,
    since="offered_at",
    stopped=_REVIEW,
    in_use=_holding,
    lookups=[
        Lookup(Account, names=["name"], indexed=["name"]),
        Lookup(Crossing, names=["guid", "account_name"]),
        Lookup(Transfer, names=["external_id"]),
    ],
    troubles=[
        Trouble(
            name="review",
            title=_("Crossings to review"),
            rows=lambda: Crossing.objects.filter(_REVIEW),
            since="offered_at",
            why=lambda crossing: f"{translated(Terms.of(crossing))}. {why_held(crossing)}".strip(),
            advice=_("No money moves until each is approved or declined."),
        ),
        Trouble(
            name="unheard",
            title=_("Verdicts not heard"),
            rows=lambda: _unflagged().filter(decided_at__isnull=False).select_related("message"),
            since="decided_at",
            why=_why_unheard,
            advice=_("The remote does not know what was decided. See why the verdict's message waits."),
            alert_after=60,
            among_owed=True,
        ),
        Trouble(
            name="failing",
            title=_("Failing claims"),
            rows=lambda: _unflagged().filter(decided_at=None),
            since="offered_at",
            advice=_("No money has moved. They are retried automatically."),
            alert_after=60,
            among_owed=True,
        ),
        Trouble(
            name="flagged",
            title=_("Flagged crossings"),
            rows=lambda: Crossing.objects.filter(~Q(flag="")).exclude(_REVIEW),
            since="offered_at",
            why=lambda crossing: crossing.flag,
            advice=_("Compare each with the remote's own record, then dismiss the flag."),
        ),
        Trouble(
            name="polls",
            title=_("Failing polls"),
            rows=_failing_polls,
            since="polled_at",
            advice=_("Nothing that the remote offers there is seen until a poll succeeds."),
            alert_after=60,
        ),
        Trouble(
            name="bad_rows",
            title=_("Offers that could not be read"),
            rows=lambda: BadRow.objects.filter(dismissed=False),
            remote="feed__remote",
            since="seen_at",
            why=lambda row: "",
            advice=_("They get no answer. Have the remote fix them, then dismiss them."),
        ),
    ],
)

ORDERS = Panel(
    name="orders",
    title=_("Orders"),
    model=Order,
    owed=Order.objects.owed,
    since="offered_at",
    stopped=_REVIEW,
    lookups=[Lookup(Order, names=["guid", "buyer"])],
    troubles=[
        Trouble(
            name="review",
            title=_("Orders to review"),
            rows=lambda: Order.objects.filter(_REVIEW),
            since="offered_at",
            why=lambda order: gettext("Its guid was decided under another remote."),
            advice=_("Its handler does not run unless it is approved."),
        ),
        Trouble(
            name="failing",
            title=_("Failing orders"),
            rows=lambda: Order.objects.needing_attention().exclude(_REVIEW),
            since="offered_at",
            advice=_("The handler is raising, or the verdict is not getting through. They are tried again."),
            alert_after=60,
            among_owed=True,
        ),
    ],
)

PANELS = (CROSSINGS, ORDERS)
