"""The portal. Every address starts with the token of `portal_url`."""

from django.urls import path

from outbox.webhooks.portal import deliveries, endpoints

_ENDPOINT = "<str:token>/endpoints/<slug:public_id>"
_DELIVERY = f"{_ENDPOINT}/deliveries/<slug:webhook_id>"

app_name = "outbox_webhooks"
urlpatterns = [
    path("<str:token>/", endpoints.index, name="endpoints"),
    path("<str:token>/events/", endpoints.events, name="events"),
    path("<str:token>/add/", endpoints.add, name="add"),
    path(f"{_ENDPOINT}/", endpoints.show, name="endpoint"),
    *(
        path(f"{_ENDPOINT}/{name}/", getattr(endpoints, name), name=name)
        for name in ("change", "reveal", "rotate", "pause", "enable", "recover", "test", "delete")
    ),
    path(f"{_DELIVERY}/", deliveries.show, name="delivery"),
    path(f"{_DELIVERY}/resend/", deliveries.resend, name="resend"),
]
