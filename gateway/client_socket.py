"""Moves one client's frames, within the memory that all clients share."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from keelmq.daemon.acceptor import open_transport
from keelmq.daemon.memory import Claim, MemoryBudget
from keelmq.daemon.tls import Certificate
from keelmq.gateway.kafka.frames import FRAME_SIZE
from keelmq.protocol.addresses import join_address
from keelmq.protocol.errors import ProtocolError
from keelmq.protocol.units import KIB

# A frame up to this size needs no claim. The socket is read at most twice as much ahead.
SMALL_FRAME_BYTES = 64 * KIB
_STALL_S = 30.0
_TLS_RECORD = b"\x16\x03"


class ClientSocket:
    """Owns a client's socket, and the claim of the frame that was read last.

    A client that stalls in the middle of a frame, either way, gets a `TimeoutError`.
    """

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, budget: MemoryBudget
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._budget = budget
        self._claim: Claim | None = None
        host, port, *_scope = writer.get_extra_info("peername") or ("unknown", 0)
        self.address = join_address(host, port)

    @classmethod
    async def open(
        cls, accepted: socket.socket, certificate: Certificate | None, budget: MemoryBudget
    ) -> "ClientSocket":
        reader = asyncio.StreamReader(SMALL_FRAME_BYTES)
        protocol = asyncio.StreamReaderProtocol(reader)
        transport = await open_transport(accepted, protocol, certificate)
        writer = asyncio.StreamWriter(transport, protocol, reader, asyncio.get_running_loop())
        return cls(reader, writer, budget)

    async def read(self, limit_bytes: int) -> bytes | None:
        """Return the next frame, or None if the client has closed between two."""
        self.release_frame()
        try:
            lead = await self._reader.readexactly(FRAME_SIZE.size)
        except asyncio.IncompleteReadError:
            return None
        (size,) = FRAME_SIZE.unpack(lead)
        if not 0 <= size <= limit_bytes:
            if lead.startswith(_TLS_RECORD):
                raise ProtocolError("the client speaks TLS, and the gateway has no --tls-cert")
            raise ProtocolError(f"a frame declares {size} bytes, and the limit is {limit_bytes}")
        if size > SMALL_FRAME_BYTES:
            return await self._read_claimed(size)
        async with asyncio.timeout(_STALL_S):
            return await self._reader.readexactly(size)

    def release_frame(self) -> None:
        if self._claim is not None:
            self._budget.release(self._claim)
            self._claim = None

    async def write(self, frame: bytes) -> None:
        """Return once the socket has taken most of it."""
        transport = self._writer.transport
        if transport.is_closing():
            raise ConnectionResetError
        transport.write(frame)
        while unsent_bytes := transport.get_write_buffer_size():
            with self._counting_unread(unsent_bytes):
                try:
                    async with asyncio.timeout(_STALL_S):
                        await self._writer.drain()
                    return
                except TimeoutError:
                    if transport.get_write_buffer_size() >= unsent_bytes:
                        raise

    def close(self) -> None:
        """A graceful close would wait for ever on a client that does not read."""
        self.release_frame()
        self._writer.close()
        asyncio.get_running_loop().call_soon(self._writer.transport.abort)

    async def _read_claimed(self, size: int) -> bytes:
        chunks: list[bytes] = []
        read_bytes = 0
        granted = asyncio.Event()
        claim = self._claim = Claim(size, granted.set, shrink=lambda: read_bytes)
        self._budget.request(claim)
        while read_bytes < size:
            while claim.waits_in is not None:
                granted.clear()
                await granted.wait()
            async with asyncio.timeout(_STALL_S):
                chunk = await self._reader.read(size - read_bytes)
            if not chunk:
                raise ConnectionResetError
            chunks.append(chunk)
            read_bytes += len(chunk)
        self._budget.note_arrived(claim)
        return b"".join(chunks)

    @contextmanager
    def _counting_unread(self, size_bytes: int) -> Iterator[None]:
        self._budget.add_unread(size_bytes)
        try:
            yield
        finally:
            self._budget.add_unread(-size_bytes)
