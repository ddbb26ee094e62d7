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
# A silent store must not hold the readers' threads for as long as an upload may take.
_READING_CLIENT: Any = _CLIENT | {"read_timeout": "10s"}
# These bridge a moment's trouble. The broker itself goes on trying after that.
_RETRIES: Any = {"max_retries": 2, "retry_timeout": timedelta(seconds=5)}
_FAILURES = exceptions.BaseError, OSError, ValueError
# A provider's error may quote a signed URL or a key, so only these parts of it are passed on.
_STATUS = re.compile(r"status code: ([0-9]{3} [A-Za-z ]{2,40}[A-Za-z])")
_CODE = re.compile(r"<Code>([A-Za-z]{1,60})</Code>")
_CREDENTIALS = re.compile(r"//169\.254\.|//metadata\.google|[Tt]oken request")
_CAUSES = {
    "incorrectly configured region": "the bucket is in another region: set AWS_REGION",
    "Connection refused": "the connection was refused",
    "dns error": "its host's name was not found",
    "invalid peer certificate": "its certificate is not trusted",
    "timed out|TimedOut": "it did not answer in time",
    "Connection reset|IncompleteMessage|response body error": "the connection broke",
    "error sending request": "it cannot be reached",
}
# A missing bucket is a 404 too, and so is the answer of a server that is no store at all.
_NO_OBJECT = "NoSuchKey", "BlobNotFound"
_NO_BUCKET = "NoSuchBucket", "ContainerNotFound"
_NOT_FOUND = FileNotFoundError, exceptions.NotFoundError
_BEYOND_THE_END = "416 "


class CloudBackend:
    """A `Backend` under a prefix of a bucket. An object is small enough for a single PUT."""

    def __init__(self, url: str) -> None:
        self.location = url
        try:
            self._store = from_url(url, client_options=_CLIENT, retry_config=_RETRIES)
            self._reading = from_url(url, client_options=_READING_CLIENT, retry_config=_RETRIES)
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
                return memoryview(self._reading.get_range(name, start=at, length=size))
            except _NOT_FOUND as error:
                if _code_of(error) in _NO_OBJECT:
                    raise ObjectMissing("it is missing") from None
                raise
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
            except _NOT_FOUND as error:
                if _code_of(error) in _NO_BUCKET:
                    raise
                # Unlike S3, the others mind a missing name, and obstore then stops.
                for name in names:
                    with contextlib.suppress(*_NOT_FOUND):
                        self._store.delete(name)

    def delete_folder(self, folder: str) -> None:
        for names in self.pages(folder):
            self.delete(names)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # A panic in Rust is no `Exception`, and would end the thread without an answer.
            if type(error).__name__ == "PanicException":
                cause = "a variable is malformed, such as a key, or an endpoint without https://"
            elif isinstance(error, _FAILURES) and not isinstance(error, ObjectMissing):
                cause = _cause_of(str(error))
            else:
                raise
            raise ArchiveFailed(f"the archive {self.location} failed: {cause}") from None


def _code_of(error: Exception) -> str | None:
    return match[1] if (match := _CODE.search(str(error))) else None


def _cause_of(text: str) -> str:
    if _CREDENTIALS.search(text):
        return "it needs credentials, and none could be had"
    answer = [match[1] for pattern in (_STATUS, _CODE) if (match := pattern.search(text))]
    causes = (cause for pattern, cause in _CAUSES.items() if re.search(pattern, text))
    return ", ".join(answer) or next(causes, "its answer was not understood")
