"""Using the admin through Django's test client."""

MARKUP = "<script>alert(1)</script>"


def page(client, url, **query):
    response = client.get(url, query)
    assert response.status_code == 200
    return response.content.decode()


def row_url(row, site="office"):
    return f"/{site}/{row._meta.app_label}/{row._meta.model_name}/{row.pk}/change/"


def act(client, url, action, *rows, **data):
    return client.post(url, {"action": action, "_selected_action": [row.pk for row in rows], **data}, follow=True)
