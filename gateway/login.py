"""Learns a connection's token by SASL/PLAIN, in which it is the password."""

from kafka.errors import (
    IllegalSaslStateError,
    SaslAuthenticationFailedError,
    UnsupportedSaslMechanismError,
)
from kafka.protocol.sasl import (
    SaslAuthenticateRequest,
    SaslAuthenticateResponse,
    SaslHandshakeResponse,
)

from keelmq.gateway.kafka.apis import Request, Response
from keelmq.gateway.tenants import Tenant, Tenants
from keelmq.protocol.errors import KeelError, PermissionDenied, Unauthenticated
from keelmq.protocol.limits import MAX_TOKEN_BYTES

_MECHANISM = "PLAIN"


class Login:
    """Owns a connection's tenant, which it has from its login or else from its first request.

    A connection logs in at most once. After a `refusal` it must be closed.
    """

    def __init__(self, tenants: Tenants) -> None:
        self.tenant: Tenant | None = None
        self.refusal: KeelError | None = None
        self.expects_bare_token = False  # After version 0's handshake, that comes with no header.
        self._tenants = tenants
        self._has_shaken_hands = False

    async def answer(self, request: Request) -> Response:
        if isinstance(request, SaslAuthenticateRequest):
            return await self._authenticate(request)
        code = 0
        if self._has_shaken_hands or self.tenant is not None:
            code = IllegalSaslStateError.errno
            self.refusal = Unauthenticated("a connection may log in only once, and only at first")
        elif request.mechanism != _MECHANISM:
            code = UnsupportedSaslMechanismError.errno
            self.refusal = Unauthenticated(f"the only SASL mechanism is {_MECHANISM}")
        self._has_shaken_hands = True
        self.expects_bare_token = request.version == 0
        return SaslHandshakeResponse(error_code=code, mechanisms=[_MECHANISM])

    async def log_in(self, message: bytes) -> None:
        """The message is an identity to act as, a user's name and a password. Only that counts."""
        self.expects_bare_token = False
        fields = message.split(b"\0")
        if len(fields) != 3 or not 0 < len(fields[-1]) <= MAX_TOKEN_BYTES:
            raise Unauthenticated("SASL/PLAIN needs a name, and a token as the password")
        self.tenant = await self._tenants.admit(fields[-1].decode(errors="replace"))

    async def admitted(self) -> Tenant:
        if self.tenant is None:
            if self._has_shaken_hands:
                raise Unauthenticated("a request came in the middle of the login")
            try:
                self.tenant = await self._tenants.admit("")
            except Unauthenticated:
                raise Unauthenticated(
                    "the cluster needs a token: use SASL/PLAIN, with one as the password"
                ) from None
        return self.tenant

    def close(self) -> None:
        if self.tenant is not None:
            self.tenant.release()

    async def _authenticate(self, request: Request) -> Response:
        """If the cluster cannot be asked, this raises: clients give up for good on a refusal."""
        if not self._has_shaken_hands or self.tenant is not None:
            self.refusal = Unauthenticated("a login must follow a handshake")
            code = IllegalSaslStateError.errno
        else:
            try:
                await self.log_in(request.auth_bytes)
                return SaslAuthenticateResponse(error_message=None)
            except PermissionDenied as error:
                self.refusal = error
                code = SaslAuthenticationFailedError.errno
        return SaslAuthenticateResponse(error_code=code, error_message=str(self.refusal))
