"""Processes that run the local engine's tasks, for machines with so many cores that threads would queue for the GIL.

A worker reads requests from its standard input, and ends as soon as that is closed: also when its job is killed.
"""

import os
import pickle
import select
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from ctrmill.formats.core.compute import startup
from ctrmill.formats.core.errors import UsageError


class Workers:
    """Starts `count` processes. As many threads may use them at once."""

    def __init__(self, count: int) -> None:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OMP_NUM_THREADS": "1"}
        command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
        # In a session of their own, they do not get the terminal's Ctrl-C. The job ends them then.
        self._all = [
            subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, start_new_session=True)
            for _ in range(count)
        ]
        self._idle: SimpleQueue[tuple[Any, bytes]] = SimpleQueue()  # each with the function that it holds
        for process in self._all:
            self._idle.put((process, b""))

    def sharing(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function that calls this one in an idle worker. Each worker is sent it once."""
        import cloudpickle

        packed = cloudpickle.dumps(function)

        def call(*arguments: object) -> Any:
            process, held = self._idle.get()
            try:
                pickle.dump((None if held is packed else packed, arguments), process.stdin)
                process.stdin.flush()
                error, result = pickle.load(process.stdout)
            except Exception:
                error = UsageError(
                    "One of the job's processes died. Unless it has printed another cause above, the system killed it "
                    "for lack of memory. Allow the job more, or give it fewer cores with `taskset`."
                )
            self._idle.put((process, b"" if error else packed))
            if error:
                raise error
            return result

        return call

    def kill(self) -> None:
        """End the processes at once. As after any kill, a file that one was writing never gets its name."""
        for process in self._all:
            with suppress(OSError), process:
                process.kill()


def _end_with_the_job() -> None:
    closing = select.poll()
    closing.register(0, select.POLLHUP)
    closing.poll()
    os._exit(0)


def _serve() -> None:
    threading.Thread(target=_end_with_the_job, daemon=True).start()
    startup.for_data_alone()
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not be taken for an answer
    with suppress(EOFError, BrokenPipeError):
        while True:
            packed, arguments = pickle.load(sys.stdin.buffer)
            try:
                if packed:
                    function = pickle.loads(packed)
                answer: tuple[Exception | None, object] = None, function(*arguments)
            except Exception as error:
                error.add_note(traceback.format_exc())
                answer = error, None
            pickle.dump(answer, answers)
            answers.flush()


if __name__ == "__main__":
    _serve()
