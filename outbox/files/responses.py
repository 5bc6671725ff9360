"""A file as an HTTP response: its safe content type, conditional requests and ranges (RFC 9110)."""

import mimetypes
import re
from collections.abc import AsyncIterator, Iterator
from typing import IO

from asgiref.sync import sync_to_async
from django.core.handlers.asgi import ASGIRequest
from django.http import HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.utils.cache import get_conditional_response
from django.utils.http import content_disposition_header, http_date

from outbox.core.text import printable
from outbox.files.reader import Opened

BLOCK = 64 * 1024
UNKNOWN = "application/octet-stream"
# A file that we serve as one of these could run as a page, if it had the type that its name or content suggests.
RISKY = (UNKNOWN, "image/svg+xml")
# A browser shows these without running anything in them as this site.
_INLINE = re.compile(
    r"image/(png|jpeg|gif|webp|avif|bmp|heic|tiff|x-icon|vnd\.microsoft\.icon)|(audio|video|font)/[\w.-]+"
    r"|application/pdf|text/(plain|vtt)"
)
# A page could load these as code, even from an attachment.
_CODE = re.compile(r"script|html|css|wasm|manifest|[/+]xml$")
# Older versions of Python know these only if the system lists them.
_NEWER_TYPES = {"webp": "image/webp", "woff": "font/woff", "woff2": "font/woff2", "m4a": "audio/mp4"}


def content_headers(name: str, *, trusted: bool) -> dict[str, str]:
    """The type goes by the extension. Unless the file is `trusted`, only a harmless type is shown in the browser."""
    extension = name.rpartition(".")[2].lower() if "." in name else ""
    kind = _NEWER_TYPES.get(extension) or mimetypes.guess_type(f"file.{extension}")[0] or UNKNOWN
    if f".{extension}" in mimetypes.suffix_map:
        # It is compressed, such as .svgz.
        kind = UNKNOWN
    is_inline = trusted or bool(_INLINE.fullmatch(kind))
    # As an attachment, an SVG file still shows in <img>, where its scripts never run.
    if not is_inline and _CODE.search(kind) and kind != "image/svg+xml":
        kind = UNKNOWN
    shown = printable(name, "_")
    return {
        "Content-Type": f"{kind}; charset=utf-8" if kind.startswith("text/") else kind,
        "Content-Disposition": content_disposition_header(not is_inline, shown) or "",
        "X-Content-Type-Options": "nosniff",
        **({} if is_inline else {"Content-Security-Policy": "sandbox"}),
    }


def file_response(request: HttpRequest, opened: Opened, headers: dict[str, str]) -> HttpResponseBase:
    """The response closes the file."""
    etag, modified = f'"{opened.sha256}"', None if opened.modified_at is None else int(opened.modified_at)
    headers = headers | {"ETag": etag, "Accept-Ranges": "bytes"}
    headers |= {} if modified is None else {"Last-Modified": http_date(modified)}
    whole = HttpResponse(headers=headers | {"Content-Length": str(opened.size)})
    decided = get_conditional_response(request, etag, modified, whole) or whole
    if decided is not whole or request.method == "HEAD":
        opened.file.close()
        return decided
    # A date in If-Range never matches, since a file may be replaced twice in a second.
    is_same = request.headers.get("If-Range", etag) == etag
    part = _range(request.headers.get("Range", ""), opened.size) if is_same else None
    if part is not None and not part:
        opened.file.close()
        return HttpResponse(status=416, headers={"Content-Range": f"bytes */{opened.size}"})
    if part:
        headers["Content-Range"] = f"bytes {part.start}-{part[-1]}/{opened.size}"
        # This keeps GZipMiddleware from compressing a range, whose positions would then be wrong.
        headers["Content-Encoding"] = "identity"
    sent = part or range(opened.size)
    body = (_AsyncBody if isinstance(request, ASGIRequest) else _Body)(opened.file, sent)
    headers["Content-Length"] = str(len(sent))
    return StreamingHttpResponse(body, status=206 if part else 200, headers=headers)


def _range(header: str, size: int) -> range | None:
    """The one range that is asked for, which is empty if it is past the end. None means the whole file."""
    match = re.fullmatch(r"bytes=([0-9]{0,19})-([0-9]{0,19})", header.strip(), re.IGNORECASE)
    if not match or not any(match.groups()) or not size:
        return None
    first, last = match.groups()
    if not first:
        return range(max(size - int(last), 0), size)
    if last and int(last) < int(first):
        return None
    return range(int(first), min(int(last) + 1, size) if last else size)


class _Blocks:
    def __init__(self, file: IO[bytes], part: range) -> None:
        self.file, self.left = file, len(part)
        file.seek(part.start)

    def read(self) -> bytes:
        block = self.file.read(min(BLOCK, self.left))
        self.left -= len(block)
        return block

    def close(self) -> None:
        self.file.close()


class _Body(_Blocks):
    def __iter__(self) -> Iterator[bytes]:
        return iter(self.read, b"")


class _AsyncBody(_Blocks):
    """Under ASGI, Django would read all of an ordinary iterator into memory."""

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while block := await sync_to_async(self.read)():
            yield block
