"""Decorators that compile loops to machine code, with Numba.

Numba checks no bounds, so a kernel checks them itself, and its tests also run with `NUMBA_BOUNDSCHECK=1`.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])


def _cached(function: F, **options: Any) -> F:
    compiled = numba.njit(function, nogil=True, **options)
    # Numba would cache code from a zip file, which is how Spark ships it, in a home folder that may take no writes,
    # and fail at the first call. The file's path is new in each job anyway.
    has_place = os.path.exists(function.__code__.co_filename) or numba.config.CACHE_LOCATOR_CLASSES
    if has_place and not numba.config.BOUNDSCHECK:  # the cache does not tell code with bounds checks from code without
        with suppress(RuntimeError):  # no folder takes writes, so each process compiles
            compiled.enable_caching()
    return cast(F, compiled)


def kernel(function: F) -> F:
    """Compile `function` at its first call, and cache the code on disk. It runs without the GIL."""
    return _cached(function)


def in_place_kernel(function: F) -> F:
    """A `kernel` that makes no array and only works on those it is given.

    It counts no references, which would cost two atomic instructions each time an array is passed to a function.
    """
    return _cached(function, _nrt=False)


def inlined(function: F) -> F:
    """Compile `function` into each in-place kernel that calls it. Python cannot call it.

    Numba's cache watches only the kernel's own file. After editing another file's function, delete `__pycache__`.
    """
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy"}
    return cast(F, numba.njit(function, forceinline=True, _nrt=False, **options))
