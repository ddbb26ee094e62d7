"""An archive's store in memory, which can be down, be full, or lie."""

from collections import Counter

from keelmq.broker.store.archive.backend import ArchiveFailed, ObjectMissing

_NAMES_PER_PAGE = 3  # So few that every listing has several pages.


class ObjectStore:
    """A `Backend`. Each name in `faults` holds for as long as its count is above 0.

    down          every call fails
    full          a put fails, and may leave a part
    drops         a put is acknowledged, and nothing is stored
    garbles       a put is acknowledged, and other bytes are stored
    misreads      a get returns other bytes than are stored
    late          a put or a delete fails, and is handed to `later`, which may yet do it
    keeps         a delete fails
    """

    location = "simulated-store"

    def __init__(self, later=lambda work: None):
        self.files = {}
        self.faults = Counter()
        self.calls = Counter()
        self.last_read = None
        self._later = later

    def objects(self):
        """Leave out the probes, and the leaders' files."""
        return {name: data for name, data in self.files.items() if name.count("/") == 3}

    def put(self, name, parts):
        self._begin("put")
        data = b"".join(parts)
        if self.faults["full"]:
            if len(data) % 2 and len(data) > 100:
                self.files[name] = data[: len(data) // 2]
            raise self._failure("it is full")
        if not self.faults["drops"]:
            data = _garbled(data) if self.faults["garbles"] else data
            self._change(lambda: self.files.update({name: data}))

    def get(self, name, at, size):
        self._begin("get")
        self.last_read = name
        if name not in self.files:
            raise ObjectMissing("it is missing")
        data = self.files[name][at : at + size]
        return _garbled(data) if self.faults["misreads"] else data

    def pages(self, folder):
        after = ""
        while True:
            self._begin("list")
            names = [name for name in self._under(folder) if name > after][:_NAMES_PER_PAGE]
            if not names:
                return
            after = names[-1]
            yield names

    def delete(self, names):
        self._begin("delete")
        if self.faults["keeps"]:
            raise self._failure("it refuses")
        self._change(lambda: [self.files.pop(name, None) for name in names])

    def delete_folder(self, folder):
        self.delete(self._under(folder))

    def _under(self, folder):
        return sorted(name for name in self.files if name.startswith(folder + "/"))

    def _begin(self, call):
        self.calls[call] += 1
        if self.faults["down"]:
            raise self._failure("it is down")

    def _change(self, work):
        if self.faults["late"]:
            self._later(work)
            raise self._failure("it timed out")
        work()

    def _failure(self, reason):
        return ArchiveFailed(f"the archive {self.location} failed: {reason}")


def _garbled(data):
    """This changes a byte near the end, which in an object is as a rule a message's."""
    at = max(0, len(data) - 2)
    return data[:at] + bytes(byte ^ 0x55 for byte in data[at : at + 1]) + data[at + 1 :]
