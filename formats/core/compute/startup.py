"""Shortens the start of ctrmill's own processes. A user's program that calls ctrmill is left as it is."""

import gc
import sys


class _UnusedLibraries:
    """Makes pandas and SciPy look absent. Arrow and Numba would import them only because they are installed."""

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name in ("pandas", "scipy"):
            raise ModuleNotFoundError(f"No module named '{name}'", name=name)


def collect_garbage_seldom() -> None:
    """Imports and TensorFlow's graphs make many objects that live on. By default, Python would keep searching them."""
    gc.set_threshold(100_000)


def for_data_alone() -> None:
    """Skip the imports that a process with no Spark, model or plug-in never needs. They take about 0.4 s."""
    collect_garbage_seldom()
    sys.meta_path.insert(0, _UnusedLibraries())
