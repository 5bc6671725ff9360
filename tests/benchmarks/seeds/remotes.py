"""Many stored remotes. This runs inside a project."""

from django.db import transaction

from outbox import api
from outbox.transport.signing import new_secret
from tests.benchmarks import bodies


def add(prefix, urls, count, *, owed=0, **settings):
    """The remotes take the URLs in turn. Their messages are numbered from 0."""
    with transaction.atomic():
        for n in range(count):
            secrets = {"token": "a-token", "signing_secrets": [new_secret()]}
            remote = api.save_remote(f"{prefix}-{n}", url=urls[n % len(urls)], actor="benchmark", **secrets, **settings)
            if owed:
                numbers = range(n * owed, (n + 1) * owed)
                api.emit_many(remote, [{"path": "/hook", "payload": bodies.payload(each)} for each in numbers])
