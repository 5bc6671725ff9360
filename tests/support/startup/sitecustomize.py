"""Keeps the garbage collector from visiting what Django loads as it starts, in the processes that tests start.

Hundreds are started, and each would spend a third of its start on that. Later objects are collected as usual.
"""

import gc
import sys


def freeze_until_django_is_ready(phase, info):
    registry = getattr(sys.modules.get("django.apps.registry"), "apps", None)
    if registry and registry.ready:
        gc.callbacks.remove(freeze_until_django_is_ready)
    elif phase == "start" and "django" in sys.modules:
        gc.freeze()


gc.callbacks.append(freeze_until_django_is_ready)
