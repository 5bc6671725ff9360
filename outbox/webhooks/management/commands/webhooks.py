import json
from datetime import datetime
from typing import Any

from django.core.management.base import CommandError

from outbox.core.parsing import trimmed
from outbox.core.schema import DAY
from outbox.management import arguments
from outbox.management.subcommands import Group, Subcommands, actor, misuse
from outbox.models import AuditEntry
from outbox.webhooks import api, catalogue
from outbox.webhooks.models import Endpoint

_EVENTS = "names or patterns such as 'invoice.*', with commas between"


class Command(Subcommands):
    help = "Manage customers' webhook endpoints, publish events, and make links to the portal."

    def add_subcommands(self, group: Group) -> None:
        arguments.add_json(group.add("events", events))
        parser = group.add("list", list_endpoints)
        parser.add_argument("--tenant", help="only this tenant's")
        states = [*Endpoint.State.values, "failing"]
        parser.add_argument("--state", type=arguments.word, choices=states, help="only those in it")
        arguments.add_json(parser)

        of_tenant = {run: group.add(run.__name__, run) for run in (add, publish, portal)}
        for parser in of_tenant.values():
            parser.add_argument("tenant", metavar="TENANT", help="the name that your application gives the customer")
        of_tenant[add].add_argument("url", metavar="URL", help="where its events are sent")
        of_tenant[add].add_argument("--events", default=catalogue.EVERYTHING, help=f"{_EVENTS} (all)")
        of_tenant[publish].add_argument("type", type=trimmed, metavar="TYPE", help="as `webhooks events` shows it")
        of_tenant[publish].add_argument("data", metavar="DATA", help="JSON")
        of_tenant[publish].add_argument("--key", help="a repeat of it publishes nothing")
        of_tenant[publish].add_argument("--stream", help="events of one stream arrive in order")
        seconds = arguments.number(int, 0, 30 * DAY)
        of_tenant[portal].add_argument("--expires-in", type=seconds, default=3600, metavar="SECONDS", help="(3600)")

        runs = (change, secret, pause, enable, recover, test, rotate, delete)
        of_endpoint = {run: group.add("set" if run is change else run.__name__, run) for run in runs}
        for run, parser in of_endpoint.items():
            parser.add_argument("endpoint", type=trimmed, metavar="ENDPOINT", help="its id, which starts with ep_")
            if run not in (change, secret):
                arguments.add_reason(parser)
        of_endpoint[change].add_argument("--url", metavar="URL", help="where its events are sent")
        of_endpoint[change].add_argument("--events", help=_EVENTS)
        for parser in (of_tenant[add], of_endpoint[change]):
            parser.add_argument("--description", metavar="TEXT", help="what it is for")
        arguments.add_time(of_endpoint[enable], "--recover-since", help="also send what it missed from this time on")
        arguments.add_time(of_endpoint[recover], "--since", help="only from this time on")
        of_endpoint[test].add_argument("--type", default=catalogue.TEST, help="send the example of this type")
        overlap = f"how long the old secrets sign too ({DAY})"
        of_endpoint[rotate].add_argument("--overlap", type=seconds, default=DAY, metavar="SECONDS", help=overlap)


def _find(public_id: str) -> Endpoint:
    found = Endpoint.objects.filter(remote__name=public_id).first() if public_id.isprintable() else None
    if found is None:
        raise CommandError(f"No endpoint has the id {public_id!r}. `webhooks list` shows them.")
    return found


def events(command: Subcommands, *, as_json: bool, **options: Any) -> None:
    """List the types of event that are registered."""
    rows = [[kind.name, str(kind.description)] for kind in api.event_types()]
    command.table(["type", "description"], rows, as_json=as_json)


def list_endpoints(command: Subcommands, *, tenant: str | None, state: str | None, **options: Any) -> None:
    """List the endpoints."""
    rows = Endpoint.objects.select_related("remote").order_by("pk") if tenant is None else api.endpoints_of(tenant)
    command.table(
        ["id", "tenant", "state", "url", "events", "last_error"],
        [
            [row.public_id, row.tenant, row.state.value, row.remote.public_url, row.events, row.remote.last_error]
            for row in (rows.in_state(state) if state else rows)
        ],
        as_json=options["as_json"],
    )


def add(command: Subcommands, *, tenant: str, url: str, events: str, description: str | None, **options: Any) -> None:
    """Add an endpoint, and print its id and its secret."""
    endpoint = api.add_endpoint(tenant, url, events=[events], description=description or "", actor=actor())
    command.stdout.write(f"{endpoint.public_id} {endpoint.secret}")


def publish(command: Subcommands, *, tenant: str, type: str, data: str, **options: Any) -> None:
    """Publish an event, and print its id."""
    try:
        parsed = json.loads(trimmed(data))
    except (ValueError, RecursionError) as error:
        raise CommandError(f"The data is not JSON: {error}.") from None
    command.stdout.write(api.publish(tenant, type, parsed, key=options["key"], stream=options["stream"]).public_id)


def portal(command: Subcommands, *, tenant: str, expires_in: int, **options: Any) -> None:
    """Print the path of a link to the tenant's portal."""
    command.stdout.write(api.portal_url(tenant, actor=actor(), expires_in=expires_in))


def change(command: Subcommands, *, endpoint: str, **options: Any) -> None:
    """Change the settings that are given."""
    values = {name: options[name] for name in ("url", "events", "description") if options[name] is not None}
    if not values:
        raise misuse("Give at least one setting. --help lists them.")
    api.change_endpoint(_find(endpoint), actor=actor(), **values)
    command.stdout.write("Saved.")


def secret(command: Subcommands, *, endpoint: str, **options: Any) -> None:
    """Print its newest signing secret."""
    found = _find(endpoint)
    AuditEntry.of(found.remote, "revealed its secret", actor=actor()).save()
    command.stdout.write(found.secret)


def pause(command: Subcommands, *, endpoint: str, reason: str, **options: Any) -> None:
    """Queue its events, and send none."""
    api.pause_endpoint(found := _find(endpoint), actor=actor(), reason=reason)
    command.stdout.write(f"It is {found.state.value}.")


def enable(command: Subcommands, *, endpoint: str, reason: str, recover_since: datetime | None, **options: Any) -> None:
    """Resume an endpoint that is paused or disabled."""
    count = api.enable_endpoint(_find(endpoint), actor=actor(), reason=reason, recover_since=recover_since)
    command.stdout.write(f"It is active. Deliveries recovered: {count:,}.")


def recover(command: Subcommands, *, endpoint: str, reason: str, since: datetime | None, **options: Any) -> None:
    """Send again what it has missed."""
    found = _find(endpoint)
    count = api.recover(found, since or found.created_at, actor=actor(), reason=reason)
    command.stdout.write(f"Deliveries recovered: {count:,}.")


def test(command: Subcommands, *, endpoint: str, reason: str, type: str, **options: Any) -> None:
    """Queue a test event for it, and print the delivery's id."""
    command.stdout.write(api.send_test(_find(endpoint), type, actor=actor(), reason=reason).webhook_id)


def rotate(command: Subcommands, *, endpoint: str, reason: str, overlap: int, **options: Any) -> None:
    """Give it a new signing secret, and print that."""
    command.stdout.write(api.rotate_secret(_find(endpoint), actor=actor(), overlap=overlap, reason=reason))


def delete(command: Subcommands, *, endpoint: str, reason: str, **options: Any) -> None:
    """Delete it, with its backlog and its history."""
    api.delete_endpoint(_find(endpoint), actor=actor(), reason=reason)
    command.stdout.write("Deleted.")
