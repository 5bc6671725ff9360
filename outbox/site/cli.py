"""`manage.py`, and the installed `waybill`."""

import os
import sys

from django.core.exceptions import ImproperlyConfigured
from django.core.management import execute_from_command_line


def main() -> None:
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "outbox.site.settings")
    # The demo has settings of its own, which load before any command sees its arguments.
    if sys.argv[1:2] == ["up"] and "--demo" in sys.argv:
        os.environ["WAYBILL_DEMO"] = "true"
    try:
        execute_from_command_line()
    except ImproperlyConfigured as error:
        if "--traceback" in sys.argv:
            raise
        sys.exit(f"Error: {error}")
