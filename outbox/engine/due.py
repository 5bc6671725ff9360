"""Finding the remotes that need a turn. The cost follows those that have work or are down, and not the rest."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from datetime import datetime, timedelta
from itertools import count
from typing import Any

from outbox.core import clock, sql
from outbox.engine.kinds import Kind
from outbox.engine.lanes import Due, Standing
from outbox.options import options
from outbox.remotes.health import Breaker, breakers_of

# A remote that has succeeded within this time is taken to be healthy, so that it stays so from one run to the next.
RECENT = timedelta(seconds=5)
# A remote that has succeeded this lately does not join the failing ones until its breaker opens.
LATELY = timedelta(minutes=1)
_STATE = "SELECT id, name, url, mode, source, held_until, last_success_at, breakers FROM outbox_remote"

# When each remote's next row is due, if it has one, by the remote's primary key.
DueTimes = Mapping[int, datetime | None]


def next_due(kinds: Sequence[Kind[Any]]) -> datetime | None:
    return min((each.at for each in _find(kinds, None)[0]), default=None)


def due_lanes(kinds: Sequence[Kind[Any]], only: DueTimes | None = None) -> list[Due]:
    """When each kind next needs a turn with each remote, in the order in which they should be served."""
    found, hints = _find(kinds, only)
    # Nothing is known of these, and any of them may hang. So that many that hang cannot keep one that works waiting,
    # the newest work goes first, servers take turns, and so do the remotes that have ever succeeded and the others.
    # The oldest work alternates with the newest, or steady new work would keep it waiting for ever.
    unknown = sorted((each for each in found if each.standing is Standing.UNKNOWN), key=lambda each: each.at)
    unknown = [each for pair in zip(reversed(unknown), unknown, strict=True) for each in pair][: len(unknown)]
    unknown = _taking_turns(unknown, lambda each: hints[each.key[1]][0])
    unknown = _taking_turns(unknown, lambda each: hints[each.key[1]][1])
    return unknown + sorted((each for each in found if each.standing is not Standing.UNKNOWN), key=lambda each: each.at)


def lets_others_through(kind: Kind[Any], breaker: Breaker) -> bool:
    """While one row alone has failed, another row need not wait for the next probe: it is the better test."""
    return not (kind.probe or breaker.probing) and (breaker.suspect is not None or kind.is_periodic)


def _taking_turns(lanes: list[Due], group_of: Callable[[Due], Hashable]) -> list[Due]:
    ranks: defaultdict[Hashable, count[int]] = defaultdict(count)
    return sorted(lanes, key=lambda each: next(ranks[group_of(each)]))


def _find(kinds: Sequence[Kind[Any]], only: DueTimes | None) -> tuple[list[Due], dict[int, tuple[str, bool]]]:
    """Also gives each remote's origin, and whether it has ever succeeded."""
    times = {kind: kind.due_times() if only is None else only for kind in kinds}
    if only is None:
        with_work = sql.among({pk for each in times.values() for pk in each})[0]
        where = f"WHERE probe_at IS NOT NULL UNION ALL {_STATE} WHERE id IN {with_work} AND probe_at IS NULL"
    else:
        where = f"WHERE id IN {sql.among(only)[0]}"
    found, hints, declared, recently = [], {}, options().remotes, clock.now() - RECENT
    for pk, name, url, mode, source, held, succeeded, stored in sql.run(f"{_STATE} {where}"):
        if mode != "active" or (source == "settings" and name not in declared):
            continue
        breakers = breakers_of(json.loads(stored) if isinstance(stored, str) else stored) if stored != "{}" else {}
        held, succeeded = held and sql.moment(held), succeeded and sql.moment(succeeded)
        hints[pk] = url, succeeded is not None
        for kind in kinds:
            at, breaker = times[kind].get(pk), breakers.get(kind.name)
            standing = Standing.HEALTHY if succeeded and succeeded > recently else Standing.UNKNOWN
            if breaker and breaker.failures and (breaker.is_open or not succeeded or succeeded < recently - LATELY):
                standing = Standing.FAILING
            if breaker and breaker.probe_at:
                at = min(at, breaker.probe_at) if at and lets_others_through(kind, breaker) else breaker.probe_at
            if at:
                found.append(Due((kind, pk), max(at, held or at), standing))
    return found, hints
