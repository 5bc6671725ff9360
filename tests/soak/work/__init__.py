"""A module for each kind of work: its remote, its traffic and its check."""

import functools

from django.conf import settings

from tests.soak.project import HOME
from tests.soak.work.documents import Documents
from tests.soak.work.escrow import Escrow
from tests.soak.work.files import Files
from tests.soak.work.handlers import Handlers
from tests.soak.work.hosts import Hosts
from tests.soak.work.inbox import Inbox
from tests.soak.work.messages import Messages
from tests.soak.work.modules import Modules
from tests.soak.work.snapshots import Snapshots
from tests.soak.work.webhooks import Webhooks

KINDS = (Messages, Handlers, Webhooks, Inbox, Snapshots, Escrow, Modules, Files, Documents, Hosts)


@functools.cache
def installed():
    kinds = KINDS if settings.SOAK["node"] == HOME else [Documents]
    return [kind() for kind in kinds if kind.name in settings.SOAK["works"]]
