"""What retention must ask before it moves the log's start."""

QueueEnds = dict[int, list[int]]  # by topic id


class Keeper:
    """This one keeps nothing. A *cut* is a position at which the log could start."""

    def passable(self, cuts: list[int]) -> list[int]:
        """Return the leading cuts that leave nothing behind that must be kept."""
        return cuts

    def losses(self, cut: int, ends: QueueEnds) -> QueueEnds:
        """Leave out the topics that outlive the log there."""
        return ends

    def give_up(self, losses: QueueEnds) -> bool:
        """Prepare for these new starts. Retention asks again until this returns True."""
        return True
