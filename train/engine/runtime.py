"""Starts TensorFlow. A job calls `start` before it imports any module that needs it."""

import os
import sys
from importlib import import_module

from ctrmill.formats.core import terminal


def start() -> None:
    if "tensorflow" in sys.modules or terminal.verbose():
        return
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
