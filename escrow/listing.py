"""Reading a remote's list of pending rows, of any length, in bounded memory.

The reply goes to a temporary file first, so that the remote never waits for our database.
"""

import codecs
import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from tempfile import SpooledTemporaryFile
from typing import IO, Any

from escrow import wire
from outbox.core.english import gettext_noop
from outbox.transport import urls
from outbox.transport.client import Client
from outbox.transport.network_errors import NETWORK_ERRORS, cause_of
from outbox.transport.reply import BadReply, Reply

# Protects the disk. The rest of a longer list is read by later polls, as our answers shorten it.
MAX_REPLY_BYTES = 256 * 1024 * 1024
# A longer row is skipped without being decoded. This leaves room for white space in a row that we would accept.
MAX_ROW_CHARACTERS = 4 * wire.MAX_ROW_BYTES
_BLOCK = 256 * 1024
_EXCERPT = 1000
_SPACE = re.compile(r"[ \t\r\n]*")
_PUNCTUATION = re.compile(r'\\.?|["\[\]{},]', re.DOTALL)


@dataclass(frozen=True)
class Unreadable:
    """A listed row that cannot be used."""

    text: str
    problem: str


@contextmanager
def download(client: Client, path: str) -> Iterator[tuple[Reply, Iterator[Any]]]:
    """Get a list within the remote's timeout. Gives the reply, and its rows, each decoded or Unreadable.

    If the list is incomplete, the iterator raises BadReply after the rows that did arrive.
    """
    with SpooledTemporaryFile(_BLOCK) as file:
        reply = _download(client, path, file)
        file.seek(0)
        yield reply, _Reader(file).elements()


def _download(client: Client, path: str, file: IO[bytes]) -> Reply:
    reply, started = Reply(url=urls.public(client.endpoint.url, path)), time.monotonic()
    try:
        with client.transfer("GET", path, repeatable=True, deadline=started + client.endpoint.timeout) as response:
            reply = replace(reply, status=response.status_code, headers=response.headers)
            while block := response.raw.read1(_BLOCK, decode_content=True):
                file.write(block)
                if file.tell() > MAX_REPLY_BYTES:
                    problem = gettext_noop(
                        "The reply is longer than {limit} bytes, so only its start was read",
                        limit=f"{MAX_REPLY_BYTES:,}",
                    )
                    reply = replace(reply, problem=problem)
                    break
    except NETWORK_ERRORS as error:
        reply = replace(reply, problem=client.describe(error), cause=cause_of(error))
    return replace(reply, seconds=time.monotonic() - started)


class _Reader:
    """Feeds the elements of a JSON array to the standard decoder, one at a time."""

    def __init__(self, file: IO[bytes]) -> None:
        # An invalid byte affects only the string that contains it, and not the whole reply.
        blocks = iter(lambda: file.read(_BLOCK), b"")
        self._blocks = codecs.iterdecode(blocks, "utf-8-sig", "surrogateescape")
        self._text, self._at = "", 0

    def elements(self) -> Iterator[Any]:
        if self._skip("["):
            more = not self._skip("]")
            while more:
                yield self._element()
                if not (more := self._skip(",")) and not self._skip("]"):
                    raise BadReply(gettext_noop("The reply is not JSON: a row is followed by neither ',' nor ']'"))
        elif not self._skip("null"):
            raise BadReply(gettext_noop("The reply is not a JSON array"))
        if self._advance():
            raise BadReply(gettext_noop("The reply is not JSON: it goes on after the array"))

    def _fill(self) -> bool:
        """Buffer more than the longest row, unless the file ends first. Returns whether any text is left."""
        while len(self._text) - self._at <= MAX_ROW_CHARACTERS and (block := next(self._blocks, "")):
            self._text, self._at = self._text[self._at :] + block, 0
        return self._at < len(self._text)

    def _advance(self) -> bool:
        """Move past white space. Returns whether any text is left."""
        while self._fill():
            space = _SPACE.match(self._text, self._at)
            if not space or space.end() == self._at:
                return True
            self._at = space.end()
        return False

    def _skip(self, token: str) -> bool:
        found = self._advance() and self._text.startswith(token, self._at)
        self._at += len(token) * found
        return found

    def _element(self) -> Any:
        self._advance()
        text, start, error = self._text, self._at, None
        try:
            value, end = wire.DECODER.raw_decode(text, start)
        except (json.JSONDecodeError, RecursionError) as raised:
            error = raised
        else:
            if end - start <= MAX_ROW_CHARACTERS:
                self._at = end
                return value
        excerpt = text[start : start + _EXCERPT]
        if (length := self._skip_element()) > MAX_ROW_CHARACTERS:
            return Unreadable(excerpt, wire.TOO_LONG)
        if isinstance(error, json.JSONDecodeError):
            if not excerpt.startswith("{"):
                raise BadReply(gettext_noop("The reply is not JSON: {error}", error=error.msg))
            return Unreadable(excerpt[:length], gettext_noop("It is not JSON: {error}", error=error.msg))
        return Unreadable(excerpt, wire.TOO_DEEP)

    def _skip_element(self) -> int:
        """Move to the end of an element by counting its brackets. Returns its length."""
        length, depth, quoted = 0, 0, False
        while self._fill():
            start, end = self._at, len(self._text)
            for match in _PUNCTUATION.finditer(self._text, start):
                token = match[0]
                if token == "\\" and match.start() > start:
                    # The character that it escapes is in the next block.
                    end = match.start()
                elif token == '"':
                    quoted = not quoted
                elif not quoted and not depth and token in ",]":
                    self._at = match.start()
                    return length + self._at - start
                elif not quoted:
                    depth += (token in "[{") - (token in "]}")
            length, self._at = length + end - start, end
        raise BadReply(gettext_noop("The reply is not JSON: it ends in the middle of a row"))
