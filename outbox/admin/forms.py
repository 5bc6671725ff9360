from typing import TYPE_CHECKING, Any

from django import forms
from django.utils import timezone
from django.utils.text import format_lazy
from django.utils.translation import gettext_lazy as _
from django.views.decorators.debug import sensitive_variables

from outbox.core.english import gettext_noop, translated
from outbox.errors import InvalidRemote, UnusableRemote
from outbox.models import Remote
from outbox.remotes.changes import plan_changes
from outbox.remotes.config import CLEANERS, PLAIN_FIELDS, SECRET_FIELDS
from outbox.transport.urls import HIDDEN

if TYPE_CHECKING:
    ModelForm = forms.ModelForm[Remote]
else:
    ModelForm = forms.ModelForm

_KEPT = _("Never shown again. Leave it empty to keep what is stored.")

# Each has a box that removes it. The client certificate's removes its key too.
REMOVABLE = ("token", "signing_secrets", "headers", "oauth2", "client_cert", "ca_bundle")
OAUTH2_FIELDS = ("oauth2_token_url", "oauth2_client_id", "oauth2_client_secret", "oauth2_scope")


class ReasonForm(forms.Form):
    reason = forms.CharField(label=_("Reason"), max_length=1000, widget=forms.Textarea({"rows": 3}))


def _secret(label: Any, help_text: Any = _KEPT, *, strip: bool = True) -> forms.CharField:
    widget = forms.PasswordInput({"autocomplete": "new-password", "class": "vTextField"})
    return forms.CharField(label=label, help_text=help_text, required=False, strip=strip, widget=widget)


class _WriteOnlyTextarea(forms.Textarea):
    def format_value(self, value: Any) -> None:
        return None


def _secret_lines(label: Any, help_text: Any) -> forms.CharField:
    widget = _WriteOnlyTextarea({"rows": 3, "autocomplete": "off", "spellcheck": "false", "class": "vLargeTextField"})
    return forms.CharField(label=label, help_text=format_lazy("{} {}", help_text, _KEPT), required=False, widget=widget)


def _line(label: Any, help_text: Any = "") -> forms.CharField:
    widget = forms.TextInput({"autocomplete": "off", "class": "vTextField"})
    return forms.CharField(label=label, help_text=help_text, required=False, widget=widget)


class RemoteForm(ModelForm):
    """Secrets are write-only. The form only validates, and `save_remote` writes."""

    token = _secret(_("Bearer token"))
    password = _secret(_("Password"), strip=False)
    signing_secrets = _secret(
        _("Signing secrets"),
        _("whsec_…, with a space between two while you rotate. They replace what is stored; empty keeps it."),
    )
    headers = _secret_lines(_("Headers"), _("One on each line, as X-Api-Key: value. They replace all that are stored."))
    oauth2_token_url = _line(_("Token URL"), _("These four replace what is stored. Leave them all empty to keep it."))
    oauth2_client_id = _line(_("Client id"))
    oauth2_client_secret = _secret(_("Client secret"), _("Never shown again."))
    oauth2_scope = _line(_("Scope"), _("Optional. Put a space between two."))
    client_cert = _secret_lines(_("Client certificate"), _("PEM text, followed by any intermediate certificates."))
    client_key = _secret_lines(_("Client key"), _("PEM text, with no passphrase."))
    ca_bundle = _secret_lines(_("CA bundle"), _("PEM text: the authorities to trust in place of the usual ones."))
    remove_headers = forms.BooleanField(label=_("Remove the headers"), required=False)
    remove_oauth2 = forms.BooleanField(label=_("Remove the OAuth2 client"), required=False)
    remove_client_cert = forms.BooleanField(label=_("Remove the client certificate and its key"), required=False)
    remove_ca_bundle = forms.BooleanField(label=_("Remove the CA bundle"), required=False)
    remove_token = forms.BooleanField(label=_("Remove the token"), required=False)
    remove_signing_secrets = forms.BooleanField(label=_("Remove the signing secrets"), required=False)
    reason = forms.CharField(
        label=_("Reason"),
        help_text=_("For the audit log."),
        required=False,
        max_length=1000,
        widget=forms.TextInput({"class": "vTextField"}),
    )

    class Meta:
        model = Remote
        fields = ["name", *PLAIN_FIELDS]
        help_texts = {
            "url": _(
                "Its path and query are encrypted, and shown only to those who may edit it. "
                "Changing its scheme, host or port drops all of its credentials but the signing secrets."
            )
        }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.instance.pk and "url" in self.fields:
            try:
                self.initial["url"] = self.instance.whole_url()
            except UnusableRemote:
                self.initial["url"] = "" if HIDDEN in self.instance.url else self.instance.url
        # Post the initial values too, so that a stale page changes only the fields that were edited on it.
        for name in self.fields.keys() & PLAIN_FIELDS:
            self.fields[name].show_hidden_initial = f"initial-{name}" in self.data or not self.is_bound

    def full_clean(self) -> None:
        super().full_clean()
        for name in (*SECRET_FIELDS, "oauth2_client_secret") if self.errors else ():
            if name in self.fields and self.data.get(name) and name not in self.errors:
                self.add_error(name, _("Enter it again: secrets are not sent back to the browser."))

    @sensitive_variables()
    def values(self) -> dict[str, Any]:
        """What the person has changed, as arguments for `save_remote`."""
        data = self.cleaned_data
        values: dict[str, Any] = {name: None for name in REMOVABLE if data.get(f"remove_{name}")}
        values |= {name: data[name] for name in self.changed_data if name in CLEANERS}
        if any(data.get(name) for name in OAUTH2_FIELDS):
            # All are given together, so that a stored secret never follows a new token URL.
            values["oauth2"] = {name.removeprefix("oauth2_"): data.get(name) for name in OAUTH2_FIELDS}
        return values | ({"username": data["username"]} if data["password"] else {})

    @sensitive_variables()
    def clean(self) -> None:
        # This has Django check that the name is free.
        super().clean()
        if self.errors:
            return
        try:
            remote = self.instance if self.instance.pk else Remote(name=self.cleaned_data["name"])
            plan_changes(remote, self.values(), guarded=True)
        except InvalidRemote as error:
            if error.field == "oauth2":
                self.add_error("oauth2_token_url", translated(gettext_noop("The OAuth2 client") + f" {error.problem}."))
                return
            field = error.field if error.field in self.fields else None
            self.add_error(field, translated(f"{self.fields[field].label} {error.problem}." if field else error))


class TestMessageForm(ReasonForm):
    path = forms.CharField(
        label=_("Path"), required=False, help_text=_("It is added to the remote's URL. Leave it empty to add nothing.")
    )


class RescheduleForm(ReasonForm):
    not_before = forms.DateTimeField(label=_("Not before"), widget=forms.DateTimeInput({"type": "datetime-local"}))
    field_order = ["not_before"]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        text = _("In the time zone %(zone)s. A time in the past means now.")
        self.fields["not_before"].help_text = text % {"zone": timezone.get_current_timezone_name()}


class RenameForm(ReasonForm):
    name = forms.CharField(label=_("New name"))


class RotationForm(ReasonForm):
    secret = forms.CharField(
        label=_("New secret"),
        help_text=_("Paste the receiver's, or generate one and copy it now. It is never shown again."),
        widget=forms.PasswordInput({"autocomplete": "off", "spellcheck": "false", "data-generate": _("Generate")}),
    )

    class Media:
        js = ["outbox/secret.js"]
