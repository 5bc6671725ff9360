"""The connection to an S3 bucket: its URL, boto3's client, and what boto3's errors mean."""

import contextlib
import importlib.util
import os
import re
import threading
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from outbox.core.english import gettext_noop
from outbox.core.text import one_line
from outbox.errors import UnusableRemote
from outbox.files.backends.base import Failed, Full, Offline, Throttled
from outbox.files.backends.common import TOO_LARGE, Source, error_class, is_in_doubt, is_name, local_or
from outbox.transport import urls
from outbox.transport.client import POOL_SIZE
from outbox.transport.endpoint import Endpoint
from outbox.transport.reply import retry_after

_FULL = {"QuotaExceeded", "XMinioStorageFull", "XMinioAdminBucketQuotaExceeded"}
_OUTAGE = {"NoSuchBucket", "RequestTimeout", "ExpiredToken", "InvalidToken", "AuthorizationHeaderMalformed"}
# Such as SlowDown, MinIO's SlowDownWrite, and the ThrottlingException of AWS's key service.
_THROTTLING = re.compile(r"SlowDown|Throttl|TooManyRequests|(Request|Bandwidth)LimitExceeded|ServerBusy")

_clients: dict[Endpoint, Any] = {}
_making = threading.Lock()


def _forget_clients() -> None:
    """A forked process must not write to its parent's connections, or wait for its parent's threads."""
    global _making
    _clients.clear()
    _making = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_clients)


class Refusal(Failed):
    """The server answered with an error that is about this request alone."""

    status = 0


class Bucket:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        try:
            self.name, self.prefix, self._server, self._region = _parse(endpoint.url)
        except ValueError as error:
            raise UnusableRemote(f"An s3:// URL {error}.") from None
        if endpoint.token or bool(endpoint.username) != bool(endpoint.password):
            raise UnusableRemote(
                gettext_noop("An s3:// remote takes the key's id as its username and the secret as its password.")
            )
        if importlib.util.find_spec("boto3") is None:
            raise UnusableRemote(
                gettext_noop("An s3:// remote needs boto3. Install django-waybill with its extra 's3'.")
            )

    def call(self, operation: str, *, changes: bool = False, **arguments: Any) -> Any:
        """`changes` is for a request whose effect others can see."""
        with self.reporting(operation, arguments.get("Key", ""), changes=changes):
            return getattr(self._client(), operation)(Bucket=self.name, **arguments)

    def call_if(self, operation: str, condition: dict[str, str], **arguments: Any) -> Any:
        """Make a conditional change. If the server or an older boto3 does not support the condition, leave it out."""
        with self.reporting(operation):
            meta = self._client().meta
            known = meta.service_model.operation_model(meta.method_to_api_mapping[operation]).input_shape.members
        if condition.keys() <= known.keys():
            try:
                return self.call(operation, changes=True, **condition, **arguments)
            except Refusal as refusal:
                if refusal.status != 501:
                    raise
            if isinstance(body := arguments.get("Body"), Source):
                body.seek(0)
        return self.call(operation, changes=True, **arguments)

    def pages(self, prefix: str, **arguments: Any) -> Iterator[dict[str, Any]]:
        while True:
            try:
                page = self.call("list_objects_v2", Prefix=prefix, **arguments)
            except Refusal as refusal:
                raise Offline(gettext_noop("The bucket cannot be listed: {error}", error=refusal)) from None
            if "IsTruncated" not in page:
                raise Offline(gettext_noop("The reply is not an S3 listing"))
            yield page
            if not page["IsTruncated"]:
                return
            if page.get("NextContinuationToken") in {None, arguments.get("ContinuationToken")}:
                raise Failed(gettext_noop("The server's listing is truncated, and has no continuation token"))
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    def presigned_url(self, key: str, seconds: int, **arguments: str) -> str:
        with self.reporting("get_object", key):
            parameters = {"Bucket": self.name, "Key": key, **arguments}
            return str(self._client().generate_presigned_url("get_object", parameters, ExpiresIn=seconds))

    @contextlib.contextmanager
    def reporting(self, operation: str, key: str = "", *, changes: bool = False) -> Iterator[None]:
        from botocore import exceptions

        try:
            yield
        except Failed:
            raise
        except exceptions.ClientError as error:
            raise self._error_for(error.response, operation, key, changes) from None
        # boto3 lets some of its own libraries' errors through.
        except Exception as error:
            if isinstance(cause := getattr(error, "kwargs", {}).get("error"), Failed):
                raise cause from None
            unsent = exceptions.EndpointConnectionError | exceptions.ConnectTimeoutError | exceptions.NoCredentialsError
            if isinstance(error, exceptions.ReadTimeoutError | exceptions.ConnectTimeoutError):
                text = gettext_noop("Timed out after {seconds} s", seconds=f"{self.endpoint.timeout:g}")
            else:
                text = self._shown(str(error) or type(error).__name__)
            raise local_or(Offline, error)(text, in_doubt=changes and not isinstance(error, unsent)) from None

    def _error_for(self, response: dict[str, Any], operation: str, key: str, changes: bool) -> Failed:
        metadata, what = response.get("ResponseMetadata", {}), f"{operation} {key!r}" if key else operation
        status = metadata.get("HTTPStatusCode", 0)
        code, message = (str(response.get("Error", {}).get(part) or "") for part in ("Code", "Message"))
        text = self._shown(f"HTTP {status}: {TOO_LARGE if status == 413 else message or code} ({what})")
        in_doubt = changes and is_in_doubt(status) and code != "SlowDown"
        if status == 507 or code in _FULL:
            return Full(text)
        seconds = retry_after(status, {"Retry-After": metadata.get("HTTPHeaders", {}).get("retry-after", "")})
        # The answer to a HEAD has no body, so there SlowDown shows only as its status.
        is_slow_down = _THROTTLING.search(code) or (status, operation) == (503, "head_object")
        if seconds is not None or is_slow_down or error_class(status) is Throttled:
            return Throttled(text, in_doubt=in_doubt, retry_after=seconds)
        bad_key = status == 403 and code not in {"AccessDenied", "InvalidObjectState", "403"}
        if bad_key or code in _OUTAGE or error_class(status) is Offline or 300 <= status < 400:
            return Offline(text, in_doubt=in_doubt)
        refusal = Refusal(text, in_doubt=in_doubt)
        refusal.status = status
        return refusal

    def _shown(self, text: str) -> str:
        """boto3 and servers repeat a request's URL. The endpoint's path is secret, being in the remote's query."""
        if path := urlsplit(self._server).path:
            text = text.replace(path, "/[secret]").replace(unquote(path), "/[secret]")
        return one_line(self.endpoint.redact(text))

    def _client(self) -> Any:
        with _making:
            if self.endpoint not in _clients:
                _clients[self.endpoint] = self._connect()
            return _clients[self.endpoint]

    def _connect(self) -> Any:
        import boto3
        from botocore.config import Config

        session = boto3.Session(self.endpoint.username or None, self.endpoint.password or None)
        # A client that is created without credentials would never look for them again.
        if session.get_credentials() is None:
            raise Offline(gettext_noop("boto3 finds no credentials. Give the remote a username and a password."))
        config = Config(
            connect_timeout=self.endpoint.timeout,
            read_timeout=self.endpoint.timeout,
            # Only our caller can tell whether it is safe to try again.
            retries={"mode": "standard", "total_max_attempts": 1},
            max_pool_connections=POOL_SIZE,
            # In the older regions, boto3 would presign with version 2, which newer buckets refuse.
            signature_version="s3v4",
            # Many servers know only Content-MD5, which we send.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            s3={"addressing_style": "path"} if self._server else None,
        )
        region = self._region or session.region_name or "us-east-1"
        client = session.client("s3", endpoint_url=self._server or None, region_name=region, config=config)
        client.meta.events.register_first("needs-retry.s3", _stop_at_redirect)
        return client


def _stop_at_redirect(response: Any, **_: Any) -> None:
    """Where a redirect names no region, boto3 asks the bucket for one, and is redirected again without end."""
    if response and 300 <= response[0].status_code < 400 and "x-amz-bucket-region" not in response[0].headers:
        raise Offline(gettext_noop("HTTP {status}: redirects are not followed", status=response[0].status_code))


def _parse(url: str) -> tuple[str, str, str, str]:
    """The bucket, the key prefix, the server and the region. The errors never repeat the URL."""
    parts = urlsplit(url)
    if not re.fullmatch(r"[\w.-]{3,255}", parts.netloc, re.ASCII):
        raise ValueError(
            gettext_noop("{subject} must name a bucket, as in s3://bucket/prefix; a server goes in ?endpoint=.")
        )
    prefix = unquote(parts.path, errors="surrogateescape").strip("/")
    if "#" in url or (prefix and not all(map(is_name, prefix.split("/")))):
        raise ValueError(gettext_noop("{subject} must not have a fragment, or an empty, '.' or '..' segment."))
    pairs = parse_qsl(parts.query, keep_blank_values=True)
    options = dict(pairs)
    if len(options) < len(pairs) or options.keys() - {"endpoint", "region"}:
        raise ValueError(gettext_noop("{subject} takes only the options 'endpoint' and 'region', once each."))
    server, region = options.get("endpoint", ""), options.get("region", "")
    if not re.fullmatch(r"([A-Za-z0-9]+(-[A-Za-z0-9]+)*)?", region):
        raise ValueError(gettext_noop("{subject} must have a region of letters, digits and hyphens."))
    if "endpoint" in options:
        if not server.lower().startswith(("http://", "https://")):
            raise ValueError(gettext_noop("{subject} must have an endpoint that starts with https:// or http://."))
        if "?" in server:
            raise ValueError(
                gettext_noop(
                    "{subject} must have an endpoint with no query, since S3's requests have queries of their own."
                )
            )
        try:
            server = urls.clean_url(server).rstrip("/")
        except ValueError as error:
            raise ValueError(gettext_noop("{subject} has an endpoint that {error}.", error=error)) from None
    return parts.netloc, prefix and f"{prefix}/", server, region
