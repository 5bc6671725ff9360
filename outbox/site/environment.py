"""Loading the standalone site's variables from the environment and from `.env`."""

import contextlib
import difflib
import os
import re
import stat
from pathlib import Path
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from outbox.core import schema
from outbox.core.parsing import trimmed
from outbox.site import dotenv
from outbox.site.variables import OUTBOX_KEYS, TRUE, Variables

VARIABLES = (*map(str.upper, schema.cleaners(Variables)), *Variables.other_keys)
# The demo replaces these, so that it never touches the real database, remotes or files.
_DEMO = {
    "DATABASE_URL": "",
    "FEATURE_PETE_NEWS": "",
    "WAYBILL_ESCROW": '{"REMOTES": ["practice"], "REVIEW_ABOVE": 1000}',
    "WAYBILL_NODE": "demo",
    "WAYBILL_PEERS": "",
    "WAYBILL_REMOTES": "",
    "WAYBILL_STAGING_DIR": "",
}


class Environment:
    """An invalid variable takes its default, and is listed in `errors` for the system check to report."""

    def __init__(self, file: Path) -> None:
        written = dotenv.read(file, ours=VARIABLES) if file.is_file() else {}
        for name, value in written.items():
            os.environ.setdefault(name, value)
        ours = [name for name in os.environ if name.upper().startswith("WAYBILL_") or name.upper() in VARIABLES]
        given = {name: _variable(name) for name in sorted(ours)}
        if given.get("WAYBILL_DEMO", "").lower() in TRUE:
            given |= _DEMO
        self.values, self.errors = schema.load(Variables, given)
        self.outbox = {key: given[f"WAYBILL_{key}"] for key in OUTBOX_KEYS if given.get(f"WAYBILL_{key}")}
        # A similar name may belong to another program, so it is only a warning.
        self.warnings = [
            schema.unknown_key((name,), VARIABLES)
            for name in written
            if name not in ours and difflib.get_close_matches(name.upper(), VARIABLES, cutoff=0.9)
        ]

    def private_folder(self, path: Path) -> Path:
        """Make the folder, or remove other users' access to an existing one."""
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise ImproperlyConfigured(f"Cannot make {path}: {error.strerror}. Set WAYBILL_DATA_DIR.") from None
        # A sticky folder, such as /tmp, is shared on purpose, so its mode is left alone.
        if (mode := path.stat().st_mode) & 0o077 and not mode & stat.S_ISVTX:
            with contextlib.suppress(OSError):
                path.chmod(0o700)
        if path.stat().st_mode & 0o077:
            self.warnings.append(f"Other users can open {path}. Point WAYBILL_DATA_DIR at a folder of this user's own.")
        return path

    def pete(self) -> dict[str, Any]:
        """Declare the remote `pete`, if it is switched on and has both a URL and a token."""
        if not self.values.feature_pete_news:
            return {}
        remote = {"URL": self.values.pete_ingest_url.rstrip("/"), "TOKEN": self.values.pete_ingest_token}
        if missing := [f"PETE_INGEST_{key}" for key, value in remote.items() if not value]:
            self.warnings.append(f"FEATURE_PETE_NEWS is on without {' and '.join(missing)}, so Pete stays off.")
            return {}
        return {"pete": remote}


def variable_names(*, pete: bool) -> dict[schema.KeyPath, str]:
    """Map each setting to the variable that sets it, for use in messages."""
    return {
        **{(name,): f"WAYBILL_{name}" for name in ("ADMINS", "SECRET_KEY", "SECRET_KEY_FALLBACKS")},
        ("CAPABILITIES",): "WAYBILL_CAPABILITIES",
        ("ESCROW",): "WAYBILL_ESCROW",
        ("OUTBOX", "ADMIN_URL"): "WAYBILL_URL",
        **{("OUTBOX", key): f"WAYBILL_{key}" for key in (*OUTBOX_KEYS, "PEERS", "REMOTES")},
        **{("OUTBOX", "REMOTES", "pete", key): f"PETE_INGEST_{key}" for key in ("URL", "TOKEN") if pete},
    }


def _variable(name: str) -> str:
    # django-environ's Env.str() would take a secret that starts with $ for the name of another variable.
    value = trimmed(os.environ[name])
    # `docker run --env-file` keeps the quotes that a shell would remove.
    return quoted[2] if (quoted := re.fullmatch(r"""(['"])(.*)\1""", value, re.DOTALL)) else value
