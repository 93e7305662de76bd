"""Lets Spark's Python processes import PySpark from its folder, where its bytecode is saved.

Spark puts its zip files first on their path. Each process would compile those anew, which takes seconds.
"""

from pathlib import Path

import pyspark

_SITECUSTOMIZE = """
import sys
sys.path[:] = [entry for entry in sys.path if not entry.endswith(("/pyspark.zip", "-src.zip", ".jar"))]
"""


def path_for(folder, home=Path(pyspark.__file__).parent):
    """Make `folder`, and return it as a PYTHONPATH that gives the PySpark at `home`, and nothing else."""
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)
    for name in ("pyspark", "py4j"):
        (folder / name).symlink_to(home.with_name(name))
    return str(folder)
