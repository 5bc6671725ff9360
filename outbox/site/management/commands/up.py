import contextlib
import secrets
import signal
import sys
import time
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from django.conf import settings
from django.contrib.auth.models import User
from django.core.management import call_command
from django.core.management.base import CommandError, CommandParser

from outbox.management import arguments
from outbox.management.subcommands import Base
from outbox.site import demo
from outbox.site.serving import listen, serving
from outbox.site.supervisor import Supervisor
from outbox.site.variables import host_address, port_number

ADMINISTRATOR = "admin"


class Command(Base):
    help = "Migrate, serve the admin, and run and watch qcluster, until Ctrl-C or SIGTERM."

    def add_arguments(self, parser: CommandParser) -> None:
        super().add_arguments(parser)
        parser.add_argument(
            "--demo", action="store_true", help="add a fake remote and sample traffic, in a data folder of its own"
        )
        port, host = arguments.checked_by(port_number), arguments.checked_by(host_address)
        parser.add_argument("--port", type=port, default=settings.WAYBILL_PORT, help="0 picks a free one (%(default)s)")
        parser.add_argument("--host", type=host, default=settings.WAYBILL_HOST, help="where to listen (%(default)s)")

    def handle(self, *args: Any, host: str, port: int, **options: Any) -> None:
        if options["demo"] and not settings.WAYBILL_DEMO:
            raise CommandError("Start the demo with `manage.py up --demo` or `waybill up --demo`.")
        self.stopping = False
        self.cluster: Supervisor | None = None
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            # Under nohup, SIGHUP must stay ignored.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self.on_signal)

        with contextlib.ExitStack() as running:
            listening = running.enter_context(listen(host, port))
            call_command("migrate", interactive=False, verbosity=0)
            password = _administrator_password()
            if settings.WAYBILL_DEMO:
                running.enter_context(demo.running())
            running.enter_context(serving(listening))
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
            self.say(f"It is shown only now. `{Path(sys.argv[0]).name} changepassword {ADMINISTRATOR}` sets another.")
        self.say(f"Data is in {settings.WAYBILL_DATA_DIR}. Ctrl-C stops it.")

    def say(self, line: str) -> None:
        # After SIGHUP the terminal is gone, and a failed write must not keep the cluster from being stopped.
        with contextlib.suppress(OSError):
            self.stdout.write(line)
            self.stdout.flush()


def _administrator_password() -> str | None:
    """Create the first administrator and return the password. The demo resets it at each start, to show it."""
    if User.objects.exists() and not settings.WAYBILL_DEMO:
        return None
    password = secrets.token_urlsafe(15)
    user = User.objects.filter(username=ADMINISTRATOR).first() or User(username=ADMINISTRATOR)
    user.is_active = user.is_staff = user.is_superuser = True
    user.set_password(password)
    user.save()
    return password
