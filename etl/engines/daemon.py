"""Runs PySpark's daemon, which forks an embedded Spark's Python workers, after the imports that all of them need.

Spark puts its zip files first on the path, and Python compiles those anew in each process, which takes seconds.
The driver's own copy of PySpark comes later on the path, and is the same code.
"""

import gc
import sys

if __name__ == "__main__":
    sys.path[:] = sorted(sys.path, key=lambda entry: entry.endswith((".zip", ".jar")))
    import pyarrow as pa
    from pyspark import daemon, worker  # noqa: F401

    from ctrmill.etl.stages import encode  # noqa: F401

    pa.array([])  # the first call loads pandas
    gc.freeze()  # a worker collects garbage after each task, and would walk all these modules
    daemon.manager()
