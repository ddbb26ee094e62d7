"""Runs a broker's coroutines on a machine's scheduler, with no real event loop."""

import asyncio
from asyncio import _get_running_loop, _set_running_loop
from functools import partial

from keelmq.protocol.errors import KeelError, StorageError


class SchedulerLoop(asyncio.AbstractEventLoop):
    """This is as much of a loop as a future and a task need."""

    def __init__(self, scheduler):
        self._scheduler = scheduler
        self._coroutines = {}  # by task

    def run(self, callback, *args):
        outer = _get_running_loop()
        _set_running_loop(self)
        try:
            callback(*args)
        finally:
            _set_running_loop(outer)

    def create_task(self, coroutine):
        task = asyncio.Task(coroutine, loop=self)
        self._coroutines[task] = coroutine
        task.add_done_callback(self._on_done)
        return task

    def close(self):
        """The process has died, and its tasks with it."""
        for coroutine in self._coroutines.values():
            coroutine.close()

    def call_exception_handler(self, context):
        """Only a task of a dead process gets here, since `_on_done` raises any failure."""

    def _on_done(self, task):
        del self._coroutines[task]
        if not task.cancelled():
            task.result()

    def create_future(self):
        return asyncio.Future(loop=self)

    def call_soon(self, callback, *args, context=None):
        self._scheduler.soon(partial(self.run, callback, *args))

    def get_debug(self):
        return False


def run_handler(scheduler, coroutine, on_answer):
    """Call `on_answer` with the reply or the error, unless the process dies first."""

    def step(_future=None):
        try:
            coroutine.send(None).add_done_callback(step)
        except StopIteration as finished:
            on_answer(finished.value)
        except StorageError:
            raise
        except KeelError as error:
            on_answer(error)

    SchedulerLoop(scheduler).run(step)
