"""Writing and moving single objects in a bucket, of any size.

Every change is conditional. The object is also checked beforehand, since some servers ignore conditions.
"""

import base64
import contextlib
import hashlib
import json
import mimetypes
import re
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import IO, Any
from urllib.parse import quote, urlencode

from outbox.core.english import gettext_noop
from outbox.core.text import one_line
from outbox.files.backends.base import Entry, Failed, Offline, Ready, Versions
from outbox.files.backends.bucket import Bucket, Refusal
from outbox.files.backends.common import (
    BLOCK_SIZE,
    Source,
    half_done,
    may_clean_up,
    name_of,
    not_replaceable,
    temporary_path,
    version_of,
)

MAX_PARTS = 10_000
PART_SIZE = 8 * 1024 * 1024
# One request could copy 5 GiB, but not within the timeout.
MAX_WHOLE_COPY = 256 * 1024 * 1024
MAX_SINGLE_COPY = 5 * 1024**3

_FREE = {"IfNoneMatch": "*"}
# A multipart copy does not inherit these from its source.
_CONTENT_HEADERS = "CacheControl ContentDisposition ContentEncoding ContentLanguage ContentType Metadata"
# No copy inherits these: it would get the bucket's defaults.
_STORAGE_HEADERS = "StorageClass ServerSideEncryption SSEKMSKeyId"
# Metadata that describes the old bytes: checksums, times, and the keys of client-side encryption.
_OF_CONTENT = re.compile(r"md5|sha-?\d|crc|checksum|hash|[acm]time$|modified|s3cmd-attrs|^x-amz-", re.IGNORECASE)

Reply = dict[str, Any]


class Objects:
    def __init__(self, bucket: Bucket) -> None:
        self.bucket = bucket

    def head(self, key: str) -> Reply | None:
        try:
            head: Reply = self.bucket.call("head_object", Key=key)
        except Refusal as refusal:
            if refusal.status == 404:
                return None
            # The answer to a HEAD has no body to say whether our credentials were refused.
            self._check_access()
            raise
        _etag(head)
        return head

    def read(self, key: str, write: Callable[[bytes], object]) -> Entry | None:
        try:
            reply = self.bucket.call("get_object", Key=key)
        except Refusal as refusal:
            self._check_access()
            if refusal.status == 404:
                return None
            raise
        with contextlib.closing(reply["Body"]) as body:
            entry = entry_of(name_of(key), reply)
            # SeaweedFS serves a folder as an empty file.
            if not entry.size and not self.head(key):
                return None
            while True:
                # boto3 raises if the body falls short of its length.
                with self.bucket.reporting("get_object", key):
                    block = body.read(BLOCK_SIZE)
                if not block:
                    return entry
                write(block)

    def put(self, key: str, source: IO[bytes], size: int, replacing: Callable[[], str | None]) -> str:
        """Returns the new version. `replacing` is called last, for the version to replace, or None for a free key."""
        start = source.tell()
        kind, encoding = mimetypes.guess_type(f"/{name_of(key)}")
        headers = {"ContentType": kind if kind and not encoding else "application/octet-stream"}

        def body(first: int, length: int) -> Reply:
            source.seek(start + first)
            return _checked(Source(source, length, to_end=first + length == size))

        def condition(version: str | None) -> dict[str, str]:
            return {"IfMatch": f'"{version}"'} if version else _FREE

        def send_part(first: int, length: int, **part: Any) -> str:
            return _etag(self.bucket.call("upload_part", **part, **body(first, length)))

        if size > PART_SIZE:
            etag = self._assemble(key, size, headers | self._inherited(key), send_part, lambda: condition(replacing()))
        else:
            content, version = body(0, size), replacing()

            def send(headers: Reply) -> Reply:
                if isinstance(content["Body"], Source):
                    content["Body"].seek(0)
                reply: Reply = self.bucket.call_if("put_object", condition(version), Key=key, **headers, **content)
                return reply

            kept = self._inherited(key, version) if version else {}
            etag = _etag(_with_tags_if_allowed(send, headers | kept), changes=True)
        self._verify(key, etag, size)
        return version_of(etag)

    def _inherited(self, key: str, version: str = "") -> Reply:
        """The user metadata and tags that a revision keeps. Given a `version`, raise if the object has another."""
        head, tags = self.head(key), []
        # Ask only if there are tags. A server that does not know this request could send the whole object.
        if head and head["ResponseMetadata"]["HTTPHeaders"].get("x-amz-tagging-count", "0") != "0":
            with contextlib.suppress(Refusal):
                tags = self.bucket.call("get_object_tagging", Key=key).get("TagSet", [])
            head = self.head(key)
        if version and not (head and version_of(head["ETag"]) == version):
            raise not_replaceable(key.removeprefix(self.bucket.prefix))
        # boto3 can send only ASCII.
        given = head.get("Metadata", {}).items() if head else ()
        metadata = {name: value for name, value in given if (name + value).isascii() and not _OF_CONTENT.search(name)}
        tagging = urlencode([(tag["Key"], tag["Value"]) for tag in tags], quote_via=quote)
        return {name: value for name, value in (("Metadata", metadata), ("Tagging", tagging)) if value}

    def mark(self, key: str) -> None:
        reply = self.bucket.call("put_object", changes=True, Key=key, Body=b"", ContentType="application/x-directory")
        _etag(reply, changes=True)

    def delete(self, key: str, **condition: str) -> None:
        reply = self.bucket.call_if("delete_object", condition, Key=key)
        if reply["ResponseMetadata"]["HTTPStatusCode"] != 204 and self.head(key):
            raise Offline(gettext_noop("The reply is not an S3 server's"), in_doubt=True)

    def move(self, source: str, target: str, *, resume: bool, ready: Ready, may_be_gone: bool = False) -> Versions:
        if not (head := self.head(source)):
            if may_be_gone:
                return {}
            raise Failed(one_line(gettext_noop("{path} is not there to be moved", path=repr(source))))
        if not (there := self.head(target)):
            ready()
            copy = self._copy(source, target, head)
        elif resume and self.are_alike(source, target):
            copy = there["ETag"]
        else:
            raise Failed(one_line(gettext_noop("{target} is taken", target=repr(target))))
        with half_done():
            self._verify(target, copy, head["ContentLength"])
            ready()
            # A source that has changed was written after the move, and stays. The copy is the only one of its bytes.
            self._delete_unchanged(source, head["ETag"])
        old, new = version_of(head["ETag"]), version_of(copy)
        return {} if old == new else {old: new}

    def sweep(self, marker: str, before: datetime) -> None:
        """Abort the multipart upload that a marker names, unless it has received a part since `before`."""
        content = bytearray()
        self.read(marker, lambda block: content.extend(block[: BLOCK_SIZE - len(content)]))
        try:
            named = json.loads(content)
            upload: Reply = {name: str(named[name]) for name in ("Key", "UploadId")}
            if upload["Key"].startswith(self.bucket.prefix):
                if any(part["LastModified"] >= before for part in self._parts(upload)):
                    return
                self.bucket.call("abort_multipart_upload", **upload)
        except (ValueError, LookupError, TypeError, RecursionError):
            # It is not the marker of a multipart upload.
            pass
        except Refusal as refusal:
            if refusal.status != 404:
                raise
        self.delete(marker)

    def _check_access(self) -> None:
        next(self.bucket.pages(self.bucket.prefix, MaxKeys=1))

    def _verify(self, key: str, etag: str, size: int) -> None:
        with half_done():
            head = self.head(key)
        # Another ETag, or none, is somebody's later change.
        if head and version_of(head["ETag"]) == version_of(etag) and head["ContentLength"] != size:
            raise Failed(
                gettext_noop(
                    "The server kept {kept} of the upload's {size} bytes",
                    kept=f"{head['ContentLength']:,}",
                    size=f"{size:,}",
                ),
                in_doubt=True,
            )

    def _assemble(
        self,
        key: str,
        size: int,
        headers: Reply,
        send_part: Callable[..., str],
        condition: Callable[[], dict[str, str]],
    ) -> str:
        """Make an object from parts, and return its ETag. Nobody sees it before the last step."""
        part_size = max(PART_SIZE, -(-size // MAX_PARTS))
        with self._multipart(key, headers) as upload:
            parts = []
            for number, first in enumerate(range(0, size, part_size), 1):
                etag = send_part(first, min(part_size, size - first), PartNumber=number, **upload)
                parts.append({"PartNumber": number, "ETag": etag})
            whole = {**upload, "MultipartUpload": {"Parts": parts}}
            return _etag(self.bucket.call_if("complete_multipart_upload", condition(), **whole), changes=True)

    @contextlib.contextmanager
    def _multipart(self, key: str, headers: Reply) -> Iterator[dict[str, str]]:
        """Start a multipart upload, and store a marker for it, so that the sweep aborts only our own uploads."""
        started = _with_tags_if_allowed(
            lambda sent: self.bucket.call("create_multipart_upload", Key=key, **sent), headers
        )
        if "UploadId" not in started:
            raise Offline(gettext_noop("The reply is not an S3 server's"))
        upload, marker = {"Key": key, "UploadId": started["UploadId"]}, self.bucket.prefix + temporary_path()
        try:
            self.bucket.call("put_object", Key=marker, Body=json.dumps(upload).encode())
            yield upload
        except Exception as error:
            if may_clean_up(error):
                with contextlib.suppress(Failed):
                    self.bucket.call("abort_multipart_upload", **upload)
                    self.delete(marker)
            raise
        with contextlib.suppress(Failed):
            self.delete(marker)

    def _parts(self, upload: Reply) -> Iterator[Reply]:
        for marker in range(0, MAX_PARTS, 1000):
            page = self.bucket.call("list_parts", PartNumberMarker=marker, MaxParts=1000, **upload)
            yield from page.get("Parts", [])
            if not page.get("IsTruncated"):
                return

    def _delete_unchanged(self, key: str, etag: str) -> None:
        if (head := self.head(key)) and version_of(head["ETag"]) == version_of(etag):
            try:
                self.delete(key, IfMatch=head["ETag"])
            except Refusal as refusal:
                if refusal.status not in {404, 412}:
                    raise

    def _copy(self, source: str, target: str, head: Reply) -> str:
        origin = {"CopySource": {"Bucket": self.bucket.name, "Key": source}, "CopySourceIfMatch": head["ETag"]}
        size, headers = head["ContentLength"], {name: head[name] for name in _STORAGE_HEADERS.split() if name in head}
        # A multipart object is copied in parts, which keeps its ETag if the part size is the same.
        if size > (PART_SIZE if "-" in head["ETag"] else MAX_WHOLE_COPY):
            try:
                return self._copy_in_parts(origin, target, head, headers)
            except Refusal as refusal:
                # Cloudflare's R2, for one, takes no condition on the source of a part.
                if refusal.status not in {400, 405, 501}:
                    raise
            if size > MAX_SINGLE_COPY:
                return self._copy_in_parts({"CopySource": origin["CopySource"]}, target, head, headers)
        reply = self.bucket.call_if("copy_object", _FREE, Key=target, **origin, **headers)
        return _etag(reply.get("CopyObjectResult", {}), changes=True)

    def _copy_in_parts(self, origin: Reply, target: str, head: Reply, headers: Reply) -> str:
        def copy_part(first: int, length: int, **part: Any) -> str:
            span = f"bytes={first}-{first + length - 1}"
            reply = self.bucket.call("upload_part_copy", CopySourceRange=span, **origin, **part)
            return _etag(reply.get("CopyPartResult", {}))

        def condition() -> dict[str, str]:
            if self.head(target):
                raise Failed(one_line(gettext_noop("{target} is taken", target=repr(target))))
            source = origin["CopySource"]["Key"]
            if "CopySourceIfMatch" not in origin and (self.head(source) or {}).get("ETag") != head["ETag"]:
                raise Failed(one_line(gettext_noop("{path} changed while it was being copied", path=repr(source))))
            return _FREE

        inherited = {name: head[name] for name in _CONTENT_HEADERS.split() if name in head}
        return self._assemble(target, head["ContentLength"], headers | inherited, copy_part, condition)

    def are_alike(self, one: str, other: str) -> bool:
        head, other_head = self.head(one), self.head(other)
        if not (head and other_head and head["ContentLength"] == other_head["ContentLength"]):
            return False
        # A copy's ETag differs under some encryption, or when its parts do.
        return head["ETag"] == other_head["ETag"] or self._digest(one) == self._digest(other)

    def _digest(self, key: str) -> bytes:
        digest = hashlib.sha256()
        self.read(key, digest.update)
        return digest.digest()


def _with_tags_if_allowed(send: Callable[[Reply], Reply], headers: Reply) -> Reply:
    """Writing tags needs a permission of its own. Without it, the file is still written."""
    try:
        return send(headers)
    except Refusal as refusal:
        if refusal.status != 403 or "Tagging" not in headers:
            raise
    return send({name: value for name, value in headers.items() if name != "Tagging"})


def _checked(source: Source) -> Reply:
    """A body with its Content-MD5. A large one is read twice, so that it is never all in memory."""
    digest = hashlib.md5(usedforsecurity=False)
    while block := source.read():
        digest.update(block)
    source.seek(0)
    # For a stream, boto3 sends "Expect: 100-continue", which costs a round trip.
    body = b"".join(iter(source.read, b"")) if len(source) <= BLOCK_SIZE else source
    return {"Body": body, "ContentLength": len(source), "ContentMD5": base64.b64encode(digest.digest()).decode()}


def _etag(reply: Reply, *, changes: bool = False) -> str:
    if not version_of(etag := str(reply.get("ETag", ""))):
        raise Offline(gettext_noop("The reply is not an S3 server's: it has no ETag"), in_doubt=changes)
    return etag


def entry_of(name: str, reply: Reply) -> Entry:
    size: int = reply["Size"] if "Size" in reply else reply.get("ContentLength", 0)
    return Entry(name=name, size=size, version=version_of(_etag(reply)), modified_at=reply.get("LastModified"))
