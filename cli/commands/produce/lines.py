"""Cuts a stream of bytes into messages: one a line, without its LF or CRLF or a UTF-8 BOM."""

from codecs import BOM_UTF8

from keelmq.protocol.limits import MAX_BODY_BYTES


class LineSplitter:
    """Keeps the unfinished line between chunks, and counts the lines that it has returned.

    It stops for good before a line that is too long, and sets `too_long`.
    """

    def __init__(self, max_line_bytes: int = MAX_BODY_BYTES) -> None:
        self.count = 0
        self.too_long = False
        self._max_line_bytes = max_line_bytes
        self._unfinished = bytearray()
        self._at_start = True

    def feed(self, chunk: bytes) -> list[bytes]:
        """Return the lines that this chunk completes. An empty chunk ends the stream."""
        if self.too_long:
            return []
        self._unfinished += chunk
        if chunk and not self._at_start and b"\n" not in chunk:
            # A long line comes in hundreds of chunks, and must not be searched anew at each.
            self._check_unfinished()
            return []
        text = bytes(self._unfinished)
        if self._at_start and (len(text) >= len(BOM_UTF8) or not BOM_UTF8.startswith(text)):
            text = text.removeprefix(BOM_UTF8)
            self._at_start = False
        lines = text.replace(b"\r\n", b"\n").split(b"\n")
        self._unfinished = bytearray(lines.pop())
        if self._unfinished and not chunk:
            lines.append(bytes(self._unfinished))
        self._check_unfinished()
        if len(text) > self._max_line_bytes:
            for index, line in enumerate(lines):
                if len(line) > self._max_line_bytes:
                    lines = lines[:index]
                    self.too_long = True
                    break
        self.count += len(lines)
        return lines

    def _check_unfinished(self) -> None:
        self.too_long = len(self._unfinished) > self._max_line_bytes + len(b"\r")
