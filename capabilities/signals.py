"""Sent after the commit, with `sender=ModuleDecision` and `decision=`."""

from django.dispatch import Signal

__all__ = ["module_changed", "module_projected", "projection_failed"]

# It has been enabled or disabled.
module_changed = Signal()
# The registry has confirmed it.
module_projected = Signal()
# The registry has begun to refuse it.
projection_failed = Signal()
