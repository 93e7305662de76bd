"""Lets Spark's workers use the kernels that the checkout has compiled, though they import ctrmill from a zip file.

By default, code from a zip file is not cached, as its path is new in each job. Numba compares the content.
"""

from pathlib import Path

from numba.core.caching import ZipCacheLocator

PACKAGES = Path(__file__).resolve().parents[2] / "src"


class Locator(ZipCacheLocator):
    def get_cache_path(self):
        return str((PACKAGES / self._internal_path).with_name("__pycache__"))
