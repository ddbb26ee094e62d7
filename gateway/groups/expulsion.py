"""Tells a member that has lost its place from a client that never had one."""

from time import monotonic

from kafka.errors import IllegalGenerationError, UnknownMemberIdError

# A client may take this long, by default, to handle its messages before it joins again.
_REMEMBER_S = 300.0


class Expulsion:
    """Remembers the group that has last turned away one connection's member.

    Some clients then forget their id, and commit once more before they join again. That looks like
    the commit of a client outside the group, and would undo the reset that expelled them.
    """

    def __init__(self) -> None:
        self._group: str | None = None
        self._until = 0.0

    def note(self, group: str, error: Exception) -> None:
        if isinstance(error, UnknownMemberIdError | IllegalGenerationError):
            self._group = group
            self._until = monotonic() + _REMEMBER_S

    def joined(self, group: str) -> None:
        if group == self._group:
            self._group = None

    def is_from(self, group: str) -> bool:
        return group == self._group and monotonic() < self._until
