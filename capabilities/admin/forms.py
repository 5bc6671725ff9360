"""The two forms of a decision: one chooses its terms, and the other authenticates the user who confirms them."""

from typing import Any, cast

from django import forms
from django.contrib.auth import update_session_auth_hash
from django.http import HttpRequest
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _
from django.views.decorators.debug import sensitive_variables

from capabilities import values
from capabilities.actions import MAX_REASON_LENGTH
from capabilities.catalogue import Module
from outbox.core import log
from outbox.core.english import translated

# This many wrong passwords in a row end the session, so that it cannot be used to guess the password.
MAX_GUESSES = 5
_GUESSES = "capabilities_wrong_passwords"


class TermsForm(forms.Form):
    version = forms.ChoiceField(label=_("Version"))
    config = forms.CharField(
        label=_("Config, as a JSON object"), required=False, widget=forms.Textarea({"rows": 4, "spellcheck": "false"})
    )

    def __init__(self, modules: list[Module], **options: Any) -> None:
        super().__init__(**options)
        self.fields["version"].choices = [(module.version, module.version) for module in modules]  # type: ignore[attr-defined]

    def clean_config(self) -> Any:
        try:
            return values.loads(self.cleaned_data["config"] or "{}")
        except ValueError as error:
            raise forms.ValidationError(translated(gettext("The config") + f" {error}.")) from None


class ConfirmForm(forms.Form):
    reason = forms.CharField(required=False, max_length=MAX_REASON_LENGTH, widget=forms.Textarea({"rows": 2}))

    def __init__(self, request: HttpRequest, slug: str, *, enabling: bool) -> None:
        # The reason is carried through "Change the plan" and back. The password never is.
        initial = {"reason": request.POST.get("reason", "")}
        super().__init__(request.POST if "confirmed" in request.POST else None, initial=initial)
        self.request, self.slug = request, slug
        self.user = cast(Any, request.user)
        self.fields["reason"].label = (
            _("Reason, for the audit log (optional)")
            if enabling
            else _("Reason, for the audit log and the registry (optional)")
        )
        # A user created without a password has an empty one, which Django considers usable.
        if self.user.password and self.user.has_usable_password():
            widget = forms.PasswordInput({"autocomplete": "current-password"})
            self.fields["password"] = forms.CharField(label=_("Your password, again"), strip=False, widget=widget)
        else:
            label = gettext("Type %(slug)s to confirm") % {"slug": slug}
            self.fields["slug"] = forms.CharField(label=label, widget=forms.TextInput({"autocomplete": "off"}))

    @property
    def guessed_too_often(self) -> bool:
        return bool(self.request.session.get(_GUESSES, 0) >= MAX_GUESSES)

    @sensitive_variables()
    def clean_password(self) -> None:
        stored, session = self.user.password, self.request.session
        if not self.user.check_password(self.cleaned_data["password"]):
            session[_GUESSES] = session.get(_GUESSES, 0) + 1
            log.warning("capabilities.wrong_password", user=self.user.get_username(), module=self.slug)
            raise forms.ValidationError(gettext("That is not your password."))
        session.pop(_GUESSES, None)
        # Checking may have upgraded the hash, which would end the session.
        if self.user.password != stored:
            update_session_auth_hash(self.request, self.user)

    def clean_slug(self) -> None:
        if self.cleaned_data["slug"].lower() != self.slug:
            raise forms.ValidationError(gettext("That is not %(slug)s.") % {"slug": self.slug})
