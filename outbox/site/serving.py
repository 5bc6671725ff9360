"""Serving the site from this process."""

import errno
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.core.management.base import CommandError
from django.core.servers.basehttp import get_internal_wsgi_application
from waitress.server import create_server


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise CommandError(f"Port {port} is in use. Choose another with --port.") from None
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "there is no such address"
        raise CommandError(f"Cannot listen on {host}, port {port}: {cause}.") from None


@contextmanager
def serving(listening: socket.socket) -> Iterator[None]:
    # The server closes the socket that it is given.
    server: Any = create_server(
        get_internal_wsgi_application(),
        sockets=[listening.dup()],
        ident="Waybill",
        # outbox.site.proxy handles these headers, so that they work alike under any server.
        clear_untrusted_proxy_headers=False,
    )
    threading.Thread(target=server.run, name="waybill-web", daemon=True).start()
    try:
        yield
    finally:
        server.accepting = False
        server.task_dispatcher.shutdown()
