"""The `OUTBOX` setting."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from ipaddress import ip_network
from typing import Annotated, Any

from outbox.core.parsing import words
from outbox.core.schema import DAY, DictOf, Schema, number, setting
from outbox.inbox.config import PREFIX, Source, source_name
from outbox.remotes.config import RemoteConfig, bearer_token, http_url, remote_name, remote_path, valid_name
from outbox.transport.guard import Network

MAX_DAYS = 36_500


def _networks(value: Any) -> tuple[Network, ...]:
    try:
        entries = words(value) if isinstance(value, str) else value
        return tuple(ip_network(str(entry).strip()) for entry in entries)
    except (TypeError, ValueError) as error:
        raise ValueError(f"must be a list of networks such as '100.64.0.0/10': {error}") from None


def _admin_url(value: Any) -> str:
    if "?" in (url := http_url(value)):
        raise ValueError("must not have a query")
    return url.rstrip("/") + "/"


@dataclass(frozen=True, kw_only=True)
class Options(Schema):
    # These belong to the other apps of outbox, and are accepted whether or not those are installed.
    other_keys = (
        *("STAGING_DIR", "MAX_FILE_BYTES", "FILE_CACHE_DIR", "FILE_CACHE_BYTES"),
        *("NODE", "PEERS", "DOCUMENTS_TRANSPORT", "MAX_ENDPOINTS"),
    )

    remotes: Annotated[Mapping[str, RemoteConfig], DictOf(valid_name, RemoteConfig)] = field(default_factory=dict)
    sources: Annotated[Mapping[str, Source], DictOf(source_name, Source)] = field(default_factory=dict)
    allowed_networks: Annotated[tuple[Network, ...], _networks] = ()
    endpoint_networks: Annotated[tuple[Network, ...], _networks] = ()
    max_payload_bytes: Annotated[int, number(int, 1, 256 * 1024 * 1024)] = 1024 * 1024
    retention_days: Annotated[int, number(int, 1, MAX_DAYS)] = 30
    key_retention_days: Annotated[int, number(int, 1, MAX_DAYS)] = 365
    metrics_token: Annotated[str, bearer_token] = field(default="", repr=False)
    alert_delay: Annotated[float, number(float, 0, DAY)] = 60
    alert_age: Annotated[float, number(float, 1, MAX_DAYS * DAY)] = 3 * 3600
    alert_remote: Annotated[str, remote_name] = ""
    alert_path: Annotated[str, remote_path] = ""
    admin_url: Annotated[str, _admin_url] = ""

    def __post_init__(self) -> None:
        # Each source of the inbox declares a remote, whose handler is the source's.
        of_sources = {PREFIX + name: source.remote for name, source in self.sources.items()}
        object.__setattr__(self, "remotes", of_sources | dict(self.remotes))

    def conflicts(self) -> Iterator[tuple[str, str]]:
        for name, source in self.sources.items():
            if self.remotes[PREFIX + name] != source.remote:
                yield "remotes", f"must not have {PREFIX + name!r}, which is the remote of the source {name!r}"


options, read = setting("OUTBOX", Options)
