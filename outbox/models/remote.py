import functools
from operator import attrgetter
from typing import Any

from django.db import models
from django.utils import timezone
from django.utils.translation import gettext_lazy as _
from django.views.decorators.debug import sensitive_variables

from outbox.core import clock
from outbox.core.english import gettext_noop
from outbox.core.leases import differing, write
from outbox.core.schema import setting_name
from outbox.errors import InvalidRemote, UnusableRemote
from outbox.options import options
from outbox.remotes import pem, vault
from outbox.remotes.config import MAX_NAME_LENGTH, PLAIN_FIELDS, SECRET_FIELDS, RemoteConfig
from outbox.transport import urls
from outbox.transport.endpoint import Endpoint, OAuth2
from outbox.transport.guard import Network

# Every turn asks for its remote's config and endpoint, so they are cached, for this many remotes.
_CACHED = 16_384
_plain_values = attrgetter(*PLAIN_FIELDS)


class Remote(models.Model):
    """A system that work is owed to.

    Read `config` for its settings: the columns of a declared remote are only a copy, made by `migrate`.
    Lock this row before changing it, or the state of its messages.
    """

    class Mode(models.TextChoices):
        ACTIVE = "active", _("Active")
        PAUSED = "paused", _("Paused")
        OFF = "off", _("Off")

    class Source(models.TextChoices):
        """Where the URL came from. One from the admin or from a customer is restricted to public addresses."""

        SETTINGS = "settings", _("Settings")
        API = "api", _("Command or code")
        ADMIN = "admin", _("Admin")
        CUSTOMER = "customer", _("Customer's endpoint")
        # The row of a deleted remote stays while the ledger or other permanent records refer to it.
        DELETED = "deleted", _("Deleted")

    name = models.CharField(_("name"), max_length=MAX_NAME_LENGTH, unique=True)
    mode = models.CharField(_("mode"), max_length=16, choices=Mode, default=Mode.ACTIVE, editable=False)
    source = models.CharField(_("set in"), max_length=16, choices=Source, default=Source.API, editable=False)
    created_at = models.DateTimeField(_("created"), default=timezone.now, editable=False)

    # The URL without its secret path and query. The whole URL is in `sealed_url` or in the settings.
    url = models.CharField(_("URL"), max_length=urls.MAX_LENGTH)
    sealed_url = models.TextField(blank=True, editable=False)
    # A hash of a declared remote's URL and credentials, used to recognise it if it is renamed in settings.
    fingerprint = models.CharField(max_length=64, blank=True, editable=False)
    username = models.CharField(_("username"), max_length=255, blank=True)
    sealed_secrets = models.TextField(blank=True, editable=False)
    timeout = models.FloatField(_("timeout"), default=RemoteConfig.timeout, help_text=_("Seconds for a whole request."))
    concurrency = models.PositiveSmallIntegerField(
        _("concurrency"), default=RemoteConfig.concurrency, help_text=_("Messages in flight at once.")
    )
    rate_limit = models.FloatField(
        _("rate limit"), null=True, blank=True, help_text=_("Messages a second. Empty for no limit.")
    )
    retry_base = models.FloatField(
        _("first wait"), default=RemoteConfig.retry_base, help_text=_("Seconds. It doubles with each failure.")
    )
    retry_cap = models.FloatField(_("longest wait"), default=RemoteConfig.retry_cap, help_text=_("Seconds."))
    retry_attempts = models.PositiveIntegerField(
        _("attempts"), default=RemoteConfig.retry_attempts, help_text=_("After this many, a message is parked.")
    )

    last_success_at = models.DateTimeField(_("last success"), null=True, editable=False)
    last_error = models.TextField(_("last error"), blank=True, editable=False)
    # The breaker of each kind of work. While any is open, the next two fields are set.
    breakers = models.JSONField(default=dict, editable=False)
    down_since = models.DateTimeField(_("down since"), null=True, editable=False)
    probe_at = models.DateTimeField(_("next probe"), null=True, editable=False)
    # Nothing is sent before this time, as the remote asked with Retry-After.
    held_until = models.DateTimeField(_("held until"), null=True, editable=False)
    # When the rate limit lets the next message start.
    paced_until = models.DateTimeField(null=True, editable=False)

    class Meta:
        verbose_name = _("remote")
        verbose_name_plural = _("remotes")
        default_permissions = ["add", "change", "view"]
        permissions = [
            ("pause_remote", "Can pause and resume remote"),
            ("test_remote", "Can test remote, and send it a test message"),
            ("rotate_remote", "Can rotate the signing secret of remote"),
        ]
        indexes = [
            models.Index(name="outbox_remote_down", fields=["probe_at"], condition=models.Q(probe_at__isnull=False))
        ]
        constraints = [
            models.CheckConstraint(name="outbox_remote_mode", condition=models.Q(mode__in=["active", "paused", "off"])),
            models.CheckConstraint(
                name="outbox_remote_declared_no_secrets",
                condition=~models.Q(source="settings") | models.Q(sealed_secrets=""),
            ),
            models.CheckConstraint(
                name="outbox_remote_open_breaker_probes",
                condition=models.Q(down_since__isnull=True, probe_at__isnull=True)
                | models.Q(down_since__isnull=False, probe_at__isnull=False),
            ),
        ]

    def __str__(self) -> str:
        return self.name

    @property
    def is_declared(self) -> bool:
        return self.name in options().remotes

    @property
    def is_withdrawn(self) -> bool:
        """It was declared in settings, and no longer is."""
        return self.source == self.Source.SETTINGS and not self.is_declared

    @property
    def is_customers(self) -> bool:
        """It is a customer's webhook endpoint. Monitoring counts all of those together, and alerts on none."""
        return self.source == self.Source.CUSTOMER

    @property
    def guard(self) -> tuple[Network, ...] | None:
        """The private networks that it may reach, or None if it may reach any address."""
        if self.is_customers:
            return options().endpoint_networks
        return options().allowed_networks if self.source == self.Source.ADMIN and not self.is_declared else None

    @property
    def is_down(self) -> bool:
        return self.down_since is not None

    @property
    def is_waiting(self) -> bool:
        return self.held_until is not None and self.held_until > clock.now()

    @property
    def config(self) -> RemoteConfig:
        """Its settings as they are now. A stored remote's secrets and the path of its URL are left encrypted."""
        return options().remotes.get(self.name) or _stored_config(_plain_values(self))

    @property
    def public_url(self) -> str:
        """Where its work goes, without secrets: its URL, or the dotted path of its handler."""
        return self.config.handler or urls.public(self.config.url)

    @sensitive_variables()
    def whole_url(self) -> str:
        """The URL with its path and query. Raises UnusableRemote if they cannot be read."""
        self._refuse_withdrawn()
        return self.config.url if self.is_declared else str(vault.unseal(self.sealed_url).get("url", self.url))

    @sensitive_variables()
    def get_endpoint(self) -> Endpoint:
        """Raises UnusableRemote if its secrets or its certificate files cannot be read."""
        if declared := options().remotes.get(self.name):
            try:
                return _declared_endpoint(declared, **pem.load(declared))
            except InvalidRemote as error:
                subject = setting_name("OUTBOX", "REMOTES", self.name, error.field.upper())
                raise UnusableRemote(f"{subject} {error.problem}.") from None
        self._refuse_withdrawn()
        sealed = (self.sealed_url, self.sealed_secrets)
        return _stored_endpoint(self.url, self.timeout, self.username, self.guard, sealed, vault.keys())

    def _refuse_withdrawn(self) -> None:
        if self.is_withdrawn:
            raise UnusableRemote(
                gettext_noop(
                    "{name} is no longer in {setting}.", name=self.name, setting=setting_name("OUTBOX", "REMOTES")
                )
            )

    def write(self, **changes: Any) -> None:
        """Change this locked row, and only the columns that differ."""
        write(self, **differing(self, changes))


@functools.lru_cache(maxsize=_CACHED)
def _stored_config(values: tuple[Any, ...]) -> RemoteConfig:
    return RemoteConfig(**dict(zip(PLAIN_FIELDS, values, strict=True)))


@functools.lru_cache(maxsize=_CACHED)
@sensitive_variables()
def _declared_endpoint(config: RemoteConfig, **pem_texts: str) -> Endpoint:
    values = {name: getattr(config, name) for name in ("url", "handler", "timeout", "username", *SECRET_FIELDS)}
    return Endpoint(**values | pem_texts)


@functools.lru_cache(maxsize=_CACHED)
@sensitive_variables()
def _stored_endpoint(
    url: str, timeout: float, username: str, guard: tuple[Network, ...] | None, sealed: tuple[str, str], keys: object
) -> Endpoint:
    """`keys` is an argument so that the cache does not open secrets whose key has been taken away."""
    values = {"url": url} | vault.unseal(sealed[0]) | vault.unseal(sealed[1])
    values["signing_secrets"] = tuple(values.get("signing_secrets", ()))
    values["headers"] = tuple(values.get("headers", {}).items())
    values["oauth2"] = OAuth2(**values["oauth2"]) if "oauth2" in values else None
    return Endpoint(**values, timeout=timeout, username=username, guard=guard)
