"""Starts TensorFlow and Keras. A job calls `start` before it imports any module that needs them."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module

from ctrmill.formats.core import terminal
from ctrmill.formats.core.compute import machine
from ctrmill.formats.core.errors import UsageError


def _load_quietly() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # Its libraries write to the descriptor while they load, before any log level applies.
    kept = os.dup(2)
    with terminal.progress("Loading TensorFlow", None):
        try:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), 2)
            import_module("tensorflow").get_logger().setLevel("ERROR")
        finally:
            os.dup2(kept, 2)
            os.close(kept)


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Pause the collector, which would search again and again the many objects that imports make."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _limit_threads(threads: int) -> None:
    """Sizes the thread pools that the user has not. TensorFlow would count all cores, whatever the CPU quota."""
    pools = import_module("tensorflow").config.threading
    with suppress(RuntimeError):  # the caller has started TensorFlow already
        if not (pools.get_intra_op_parallelism_threads() or "TF_NUM_INTRAOP_THREADS" in os.environ):
            pools.set_intra_op_parallelism_threads(threads)
        if not (pools.get_inter_op_parallelism_threads() or "TF_NUM_INTEROP_THREADS" in os.environ):
            pools.set_inter_op_parallelism_threads(threads)


@_no_garbage_collection()
def start(threads: int | None = None) -> None:
    """Imports TensorFlow and Keras. The first call sets the `threads`: by default, the cores that we may use."""
    if "keras" not in sys.modules:
        os.environ["KERAS_BACKEND"] = "tensorflow"  # whatever the user has chosen for other programs
    if "tensorflow" not in sys.modules and not terminal.verbose():
        _load_quietly()
    _limit_threads(threads or machine.available_cores())
    if (backend := import_module("keras").config.backend()) != "tensorflow":
        raise UsageError(
            f"Keras was imported with the backend '{backend}', and ctrmill trains on TensorFlow. "
            "Set KERAS_BACKEND=tensorflow before importing Keras."
        )
