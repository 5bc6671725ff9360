"""Using the admin through Django's test client."""

from outbox.engine import bulk_actions

MARKUP = "<script>alert(1)</script>"


def page(client, url, **query):
    response = client.get(url, query)
    assert response.status_code == 200
    return response.content.decode()


def row_url(row, site="office"):
    return f"/{site}/{row._meta.app_label}/{row._meta.model_name}/{row.pk}/change/"


def act(client, url, action, *rows, **data):
    """Take an action. With `confirmed`, also answer its question, if it asks one."""
    chosen = {"action": action, "_selected_action": [row.pk for row in rows], **data}
    asked = client.post(url, {name: value for name, value in chosen.items() if name != "confirmed"}, follow=True)
    if "confirmed" in data and "kept" in (asked.context or ()):
        return client.post(url, kept(asked) | chosen, follow=True)
    return asked


def kept(asked):
    """The hidden fields of a page that asks for confirmation."""
    fields = {}
    for name, value in asked.context["kept"]:
        fields.setdefault(name, []).append(value)
    return fields


def confirm(client, asked, **data):
    """Press the button of a page that asks for confirmation."""
    return client.post(asked.wsgi_request.get_full_path(), kept(asked) | {"confirmed": 1, **data}, follow=True)


def said(response):
    """The messages on a page, each with its level."""
    return [(message.level_tag, str(message)) for message in response.context["messages"]]


def just_before_the_change(monkeypatch, interfere):
    """Have someone else act after an action has chosen its rows, and before its first batch."""
    perform, waiting = bulk_actions.perform, [interfere]

    def late(*args):
        while waiting:
            waiting.pop()()
        perform(*args)

    monkeypatch.setattr(bulk_actions, "perform", late)
