"""Checks which Spark this process has. Importing this module does not import PySpark."""

import os
import re
from typing import Any

from ctrmill.formats.core.errors import UsageError

LEAST_SPARK = 3, 5


def is_submitted() -> bool:
    """Whether spark-submit started this process."""
    return "PYSPARK_GATEWAY_PORT" in os.environ


def require(spark: Any, least: tuple[int, int], user: str) -> None:
    """Raise `UsageError` if PySpark, or the session `spark`, is older than `least`. `user` names the command."""
    import pyspark

    for version in (pyspark.__version__, *([spark.version] if spark else [])):
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < least:
            raise UsageError(f"{user} needs Spark {least[0]}.{least[1]} or later, and this is {version}. Upgrade it.")
