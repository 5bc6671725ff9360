"""A remote's certificates and private key, which are given as PEM text or as the path of a file."""

import functools
import os
import re
import stat
import warnings
from typing import Any

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from django.views.decorators.debug import sensitive_variables

from outbox.core.decoding import decode
from outbox.core.english import gettext_noop
from outbox.core.parsing import local_path
from outbox.errors import InvalidRemote

FIELDS = ("client_cert", "client_key", "ca_bundle")
MAX_BYTES = 1024 * 1024
_BEGIN = "-----BEGIN "
_BLOCK = re.compile(r"-----BEGIN ([A-Z0-9 ]{1,40})-----([^-]*)-----END \1-----")
_CONVERT = gettext_noop("convert a DER or PKCS #12 file with openssl")


def text_or_path(value: Any) -> str:
    """The cleaner of the three settings. It reads no file, so a machine that only emits needs none."""
    if not isinstance(value, str | bytes | os.PathLike):
        raise ValueError(
            gettext_noop("{subject} must be PEM text or the path of a file, not {type}.", type=type(value).__name__)
        )
    text = os.fsdecode(value)
    if len(text) > MAX_BYTES:
        raise ValueError(gettext_noop("{subject} must be at most {limit} bytes.", limit=f"{MAX_BYTES:,}"))
    if is_path(text) and not text.isprintable():
        raise ValueError(
            gettext_noop(
                "{subject} must be PEM text, which starts with {start}, or the path of a file; {why}.",
                start=_BEGIN.strip(),
                why=_CONVERT,
            )
        )
    return text


def is_path(value: str) -> bool:
    return bool(value) and _BEGIN not in value


@sensitive_variables()
def load(config: object) -> dict[str, str]:
    """The PEM text of a config's three settings. A file is read again only if it has changed. Raises InvalidRemote."""
    return _checked(*(_text(field, getattr(config, field)) for field in FIELDS))


@sensitive_variables()
def _text(field: str, value: str) -> str:
    if not is_path(value):
        return value
    # The errors leave the path out, because it may be a key that has lost its first line.
    try:
        found = local_path(value).stat()
        if not stat.S_ISREG(found.st_mode) or found.st_size > MAX_BYTES:
            raise InvalidRemote(
                field,
                gettext_noop("{subject} must name a regular file of at most {limit} bytes.", limit=f"{MAX_BYTES:,}"),
            )
        return _read(value, (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns))
    except OSError as error:
        raise InvalidRemote(
            field,
            gettext_noop("{subject} is neither PEM text nor a file that can be read: {error}.", error=error.strerror),
        ) from None


@functools.lru_cache(maxsize=256)
def _read(path: str, version: object) -> str:
    data = local_path(path).read_bytes()
    try:
        text = decode(data)
    except ValueError:
        # The comments between certificates may be in any encoding.
        text = data.decode("latin-1")
    # An empty file must not pass for a setting that was left out.
    return text or "\n"


@functools.lru_cache(maxsize=256)
@sensitive_variables()
def _checked(client_cert: str, client_key: str, ca_bundle: str) -> dict[str, str]:
    texts = dict.fromkeys(FIELDS, "")
    if ca_bundle:
        texts["ca_bundle"] = _certificates("ca_bundle", ca_bundle)[0]
    if client_key and not client_cert:
        raise InvalidRemote("client_key", gettext_noop("{subject} needs a client certificate."))
    if client_cert:
        texts["client_cert"], chain = _certificates("client_cert", client_cert)
        if not client_key and "PRIVATE KEY-----" not in client_cert:
            raise InvalidRemote(
                "client_key", gettext_noop("{subject} is required, unless the client certificate's text includes it.")
            )
        field = "client_key" if client_key else "client_cert"
        texts["client_key"], key = _private_key(field, client_key or client_cert)
        if key.public_key() != chain[0].public_key():
            raise InvalidRemote(
                field, gettext_noop("{subject} does not match: the key must be that of the first client certificate.")
            )
    return texts


@sensitive_variables()
def _blocks(text: str, kind: str) -> list[str]:
    """The blocks of one kind, rewritten with standard lines. A variable or a form may have lost or escaped those."""
    blocks = []
    for label, body in _BLOCK.findall(text):
        if label.endswith(kind):
            lines = re.findall(".{1,64}", re.sub(r"\\[rn]|\s", "", body))
            blocks.append("\n".join([f"-----BEGIN {label}-----", *lines, f"-----END {label}-----\n"]))
    return blocks


@sensitive_variables()
def _certificates(field: str, text: str) -> tuple[str, list[x509.Certificate]]:
    if not (blocks := _blocks(text, "CERTIFICATE")):
        raise InvalidRemote(field, gettext_noop("{subject} holds no PEM certificate; {why}.", why=_CONVERT))
    try:
        # Common bundles include old roots that cryptography warns of.
        with warnings.catch_warnings(action="ignore"):
            certificates = x509.load_pem_x509_certificates("".join(blocks).encode())
    except (ValueError, x509.InvalidVersion):
        certificates = []
    if len(certificates) != text.count(f"{_BEGIN}CERTIFICATE-----") or not certificates:
        raise InvalidRemote(field, gettext_noop("{subject} holds a certificate that is damaged or cut short."))
    return "".join(blocks), certificates


@sensitive_variables()
def _private_key(field: str, text: str) -> tuple[str, Any]:
    if "ENCRYPTED PRIVATE KEY" in text or "4,ENCRYPTED" in text:
        raise InvalidRemote(
            field, gettext_noop("{subject} holds a key with a passphrase; remove that with `openssl pkey`.")
        )
    if len(blocks := _blocks(text, "PRIVATE KEY")) != 1:
        raise InvalidRemote(field, gettext_noop("{subject} must hold one PEM private key; {why}.", why=_CONVERT))
    try:
        # The key is only compared here, and validating a large RSA key takes seconds.
        return blocks[0], load_pem_private_key(blocks[0].encode(), None, unsafe_skip_rsa_key_validation=True)
    except (ValueError, UnsupportedAlgorithm):
        raise InvalidRemote(
            field, gettext_noop("{subject} holds a key that is damaged, or of a kind that TLS cannot use.")
        ) from None
