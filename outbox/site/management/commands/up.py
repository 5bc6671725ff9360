import contextlib
import errno
import os
import secrets
import signal
import socket
import threading
import time
from argparse import ArgumentTypeError
from collections.abc import Iterator
from ipaddress import ip_address
from typing import Any

from django.conf import settings
from django.contrib.auth.models import User
from django.core.management import call_command
from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.core.servers.basehttp import get_internal_wsgi_application
from waitress.server import create_server

from outbox.engine.db import UNAVAILABLE
from outbox.management.subcommands import database_error
from outbox.site import demo
from outbox.site.supervisor import Supervisor

ADMINISTRATOR = "admin"


def port_number(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) < 65536):
        raise ArgumentTypeError(f"{text!r} (from --port or WAYBILL_PORT) is not a port from 0 to 65535")
    return int(text)


class Command(BaseCommand):
    help = "Migrate, serve the admin, and run and watch qcluster, until Ctrl-C or SIGTERM."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "--demo", action="store_true", help="add a practice remote and sample traffic, in a data folder of its own"
        )
        parser.add_argument(
            "--port", type=port_number, default=settings.WAYBILL_PORT, help="the port to serve on; 0 picks one (8000)"
        )
        parser.add_argument("--host", default=settings.WAYBILL_HOST, help="the address to listen on (127.0.0.1)")

    def handle(self, *args: Any, host: str, port: int, **options: Any) -> None:
        if options["demo"] and not settings.WAYBILL_DEMO:
            raise CommandError("Start the demo with `manage.py up --demo` or `waybill up --demo`.")
        self.stopping = False
        self.cluster: Supervisor | None = None
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            # Under nohup, a hang-up stays ignored.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self.on_signal)

        with contextlib.ExitStack() as running:
            listening = running.enter_context(_listen(host, port))
            try:
                call_command("migrate", interactive=False, verbosity=0)
                password = _administrator_password()
            except UNAVAILABLE as error:
                raise database_error(error) from None
            if settings.WAYBILL_DEMO:
                running.enter_context(demo.running())
            running.enter_context(_serving(listening))
            address, port, *_ = listening.getsockname()
            self.greet(host, port, password, local=ip_address(address).is_loopback)
            if not self.stopping:
                self.cluster = Supervisor()
                running.callback(self.cluster.stop)
                while not self.stopping:
                    self.cluster.check()
                    time.sleep(0.5)
                self.say("Stopping once the requests in flight have finished. Ctrl-C again stops at once.")
        self.say("Stopped.")

    def on_signal(self, number: int, frame: object) -> None:
        if self.stopping and number == signal.SIGINT and self.cluster:
            self.cluster.kill()
        self.stopping = True

    def greet(self, host: str, port: int, password: str | None, *, local: bool) -> None:
        shown = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        shown = f"[{shown}]" if ":" in shown else shown
        settings.ALLOWED_HOSTS.append(shown)
        self.say(f"Waybill is up at http://{shown}:{port}/admin/")
        if settings.SECURE_SSL_HOST:
            self.say(f"Browsers are sent to https://{settings.SECURE_SSL_HOST}/admin/, which your proxy must serve.")
        elif not local:
            self.say("Other machines can reach it, and passwords travel unencrypted. Set WAYBILL_URL, behind TLS.")
        if password:
            self.say(f"Log in as {ADMINISTRATOR} with the password {password}")
        if password and not settings.WAYBILL_DEMO:
            self.say(f"It is shown only now. `changepassword {ADMINISTRATOR}` sets another.")
        self.say(f"Data is in {settings.WAYBILL_DATA_DIR}. Ctrl-C stops it.")

    def say(self, line: str) -> None:
        # After a hang-up there is no terminal, and the cluster must still be stopped.
        with contextlib.suppress(OSError):
            self.stdout.write(line)
            self.stdout.flush()


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise CommandError(f"Port {port} is in use. Choose another with --port.") from None
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "there is no such address"
        raise CommandError(f"Cannot listen on {host}, port {port}: {cause}.") from None


def _administrator_password() -> str | None:
    """Make the first administrator. The demo's gets a new password at each start, so there is one to show."""
    if User.objects.exists() and not settings.WAYBILL_DEMO:
        return None
    password = secrets.token_urlsafe(15)
    user = User.objects.filter(username=ADMINISTRATOR).first() or User(username=ADMINISTRATOR)
    user.is_active = user.is_staff = user.is_superuser = True
    user.set_password(password)
    user.save()
    return password


@contextlib.contextmanager
def _serving(listening: socket.socket) -> Iterator[None]:
    # The server closes the socket that it is given.
    server: Any = create_server(
        get_internal_wsgi_application(),
        sockets=[listening.dup()],
        ident="Waybill",
        # outbox.site.proxy judges them, under any server.
        clear_untrusted_proxy_headers=False,
    )
    threading.Thread(target=server.run, name="waybill-web", daemon=True).start()
    try:
        yield
    finally:
        server.accepting = False
        server.task_dispatcher.shutdown()
