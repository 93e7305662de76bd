"""Loops that Numba compiles to machine code.

Numba checks no bounds, so a kernel checks them itself, and its tests also run with `NUMBA_BOUNDSCHECK=1`.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F) -> F:
    """Compile `function` at its first call, and cache the code on disk. It runs without the GIL."""
    return cast(F, numba.njit(function, nogil=True, cache=True))
