"""Which remotes monitoring names. All others are counted in two groups, so its size does not grow with theirs."""

from collections.abc import Collection
from typing import Any

from django.db.models import BigIntegerField, Case, F, QuerySet, Value, When

from outbox.models import Remote
from outbox.options import options

MAX_NAMED = 50
# These take the place of a remote's primary key. No remote's name has brackets.
CUSTOMERS, OTHERS = -1, -2
GROUPS = {CUSTOMERS: "(customers)", OTHERS: "(others)"}
NOT_OWN = (Remote.Source.CUSTOMER, Remote.Source.DELETED)


def own() -> QuerySet[Remote]:
    """The remotes that staff look after: not customers' endpoints."""
    return Remote.objects.exclude(source__in=NOT_OWN)


def customers() -> QuerySet[Remote, Any]:
    return Remote.objects.filter(source=Remote.Source.CUSTOMER).values("pk")


def named() -> list[Remote]:
    """By name. Declared remotes are chosen first and then the oldest, so that a new remote displaces none."""
    is_declared = Case(When(name__in=list(options().remotes)[:MAX_NAMED], then=0), default=1)
    return sorted(own().order_by(is_declared, "pk")[:MAX_NAMED], key=lambda remote: remote.name)


def with_group(rows: QuerySet[Any], lookup: str | None, named: Collection[int]) -> Any:
    """Annotate `group`: the primary key of a row's remote if that is named, or else CUSTOMERS or OTHERS."""
    if not lookup:
        return rows.annotate(group=Value(None, BigIntegerField())).order_by()
    # Adding 0 stops the planner using the remote's index, which covers finished rows.
    return (
        rows.alias(its_remote=F(lookup) + 0)
        .annotate(
            group=Case(
                When(its_remote__in=list(named), then="its_remote"),
                When(its_remote__isnull=True, then=CUSTOMERS),
                When(its_remote__in=customers(), then=CUSTOMERS),
                default=OTHERS,
                output_field=BigIntegerField(),
            )
        )
        .order_by()
    )


def without_customers(rows: QuerySet[Any], lookup: str | None = "remote") -> Any:
    return rows.alias(its_remote=F(lookup) + 0).exclude(its_remote__in=customers()) if lookup else rows
