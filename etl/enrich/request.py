"""What is asked of `enrich`."""

from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow as pa

from ctrmill.etl.enrich.parsing import read_times
from ctrmill.etl.enrich.spec import Spec
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.features import times
from ctrmill.formats.logs.opening import frames
from ctrmill.formats.logs.opening.log import Reading


@dataclass(frozen=True)
class Request:
    spec: Spec
    logs: frames.PathsOrFrame
    earlier: frames.PathsOrFrame
    sides: Mapping[str, frames.PathsOrFrame]  # by the spec's `logs`
    reading: Reading
    out: str
    latest: str | None
    since: str | None
    until: str | None
    max_rejected: float
    overwrite: bool

    def instants(self) -> tuple[int | None, int | None]:
        """Those of --since and --until."""
        return _instant("since", self.since, self.spec), _instant("until", self.until, self.spec)


def _instant(flag: str, text: str | None, spec: Spec) -> int | None:
    if text is None:
        return None
    for format in (None if spec.time_format == "auto" else spec.time_format, None):
        if (found := int(read_times(pa.array([text]), format, spec.zone)[0])) > times.UNREADABLE:
            return found
    raise UsageError(f"--{flag} must be a time such as 2024-01-31 or 2024-01-31T09:30:00Z, not {text!r:.40}.")
