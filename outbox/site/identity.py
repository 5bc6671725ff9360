"""The standalone site's `CAPABILITIES` setting."""

from pathlib import Path
from typing import Any

from outbox.site.environment import Environment


def capabilities_setting(env: Environment, folder: Path, *, demo: bool) -> dict[str, Any]:
    return {} if demo else env.json_object("WAYBILL_CAPABILITIES")
