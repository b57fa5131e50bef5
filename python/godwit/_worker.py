"""Runs a C call that has Python callbacks on a thread of its own.

On the main thread, Ctrl-C would be raised inside a callback, where ctypes swallows it.
"""

import threading
from collections.abc import Callable
from queue import SimpleQueue


class Worker:
    def __init__(self) -> None:
        self._stop = threading.Event()
        self._errands: SimpleQueue[Callable[[], object] | None] = SimpleQueue()

    def stopped(self) -> bool:
        """For the call's cancel callback."""
        return self._stop.is_set()

    def post(self, errand: Callable[[], object]) -> None:
        """Has the thread that waits in run() do this. What it raises stops the call."""
        self._errands.put(errand)

    def fail(self, exception: BaseException) -> None:
        def raise_it() -> None:
            raise exception

        self.post(raise_it)

    def run(self, function: Callable[..., object], *arguments: object) -> None:
        def work() -> None:
            try:
                function(*arguments)
            except BaseException as exception:
                self.fail(exception)
            self._errands.put(None)

        thread = threading.Thread(target=work, name="godwit", daemon=True)
        try:
            thread.start()
            while errand := self._errands.get():
                errand()
        finally:
            self._stop.set()
            if thread.is_alive():
                thread.join()
