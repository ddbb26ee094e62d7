"""An archive in S3, GCS or Azure. obstore finds the provider's credentials by itself."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

from obstore import exceptions
from obstore.store import from_url

from keelmq.broker.store.archive.backend import NAMES_PER_PAGE, ArchiveFailed, ObjectMissing
from keelmq.protocol.errors import InvalidArgument
from keelmq.protocol.packing import Buffer

# Only an endpoint that is given as http:// is reached without TLS.
_CLIENT: Any = {"allow_http": True, "connect_timeout": "5s", "timeout": "60s"}
# These bridge a moment's trouble. The broker itself goes on trying after that.
_RETRIES: Any = {"max_retries": 2, "retry_timeout": timedelta(seconds=5)}
_FAILURES = exceptions.BaseError, OSError, ValueError
# A provider's error may quote a signed URL or a key, so only these parts of it are passed on.
_STATUS = re.compile(r"status code: ([0-9]{3} [A-Za-z ]{2,40}[A-Za-z])")
_CODE = re.compile(r"<Code>([A-Za-z]{1,60})</Code>")
_CAUSE = re.compile(
    r"Connection (?:refused|reset)|dns error|timed out|TimedOut|invalid peer certificate"
    r"|IncompleteMessage|error sending request"
)
_CREDENTIALS = re.compile(r"169\.254\.|metadata\.google|[Tt]oken request|[Cc]redential")
_BEYOND_THE_END = "416 "


class CloudBackend:
    """A `Backend` under a prefix of a bucket. An object is small enough for a single PUT."""

    def __init__(self, url: str) -> None:
        self.location = url
        try:
            self._store = from_url(url, client_options=_CLIENT, retry_config=_RETRIES)
        except _FAILURES:
            raise InvalidArgument(
                f"--archive {url} cannot be used: check it, and the provider's variables"
            ) from None

    def put(self, name: str, parts: Sequence[Buffer]) -> None:
        with self._reporting():
            self._store.put(name, b"".join(parts), use_multipart=False)

    def get(self, name: str, at: int, size: int) -> Buffer:
        with self._reporting():
            try:
                return memoryview(self._store.get_range(name, start=at, length=size))
            except (FileNotFoundError, exceptions.NotFoundError):
                raise ObjectMissing("it is missing") from None
            except exceptions.GenericError as error:
                if (status := _STATUS.search(str(error))) and status[1].startswith(_BEYOND_THE_END):
                    return b""
                raise

    def pages(self, folder: str) -> Iterator[list[str]]:
        with self._reporting():
            for page in self._store.list(folder, chunk_size=NAMES_PER_PAGE):
                yield [each["path"] for each in page]

    def delete(self, names: Sequence[str]) -> None:
        with self._reporting():
            try:
                self._store.delete(list(names))
            except (FileNotFoundError, exceptions.NotFoundError):
                # Unlike S3, the others mind a missing name, and obstore then stops.
                for name in names:
                    with contextlib.suppress(FileNotFoundError, exceptions.NotFoundError):
                        self._store.delete(name)

    def delete_folder(self, folder: str) -> None:
        for names in self.pages(folder):
            self.delete(names)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except _FAILURES as error:
            raise ArchiveFailed(f"the archive {self.location} failed: {_cause_of(error)}") from None


def _cause_of(error: Exception) -> str:
    text = str(error)
    answer = [match[1] for pattern in (_STATUS, _CODE) if (match := pattern.search(text))]
    if not answer and _CREDENTIALS.search(text):
        return "no credentials were found"
    return ", ".join(answer or _CAUSE.findall(text)[-1:] or [type(error).__name__])
