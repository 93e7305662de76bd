"""The arguments of one run of `enrich`."""

from collections.abc import Mapping
from dataclasses import dataclass

from ctrmill.etl.enrich.spec import SideReading, Spec, stated
from ctrmill.formats.features import times
from ctrmill.formats.logs.opening import frames
from ctrmill.formats.logs.opening.log import Reading


@dataclass(frozen=True)
class EnrichRequest:
    spec: Spec
    logs: frames.PathsOrFrame
    earlier: frames.PathsOrFrame
    sides: Mapping[str, frames.PathsOrFrame]  # by the spec's `logs`
    reading: Reading
    out: str
    latest: str | None
    state: str | None
    since: str | None
    until: str | None
    max_rejected: float
    overwrite: bool
    rebuild: bool  # start the state anew, in the folder of an earlier one
    commit: bool  # or else the next state waits for `state.commit`

    @property
    def side_reading(self) -> SideReading:
        """The flags that apply to the side tables too."""
        return SideReading(quotes=self.reading.quotes, decimal=self.reading.decimal, encoding=self.reading.encoding)

    def instants(self) -> tuple[int | None, int | None]:
        """--since and --until, in microseconds since 1970."""
        return _instant("since", self.since, self.spec), _instant("until", self.until, self.spec)


def _instant(flag: str, text: str | None, spec: Spec) -> int | None:
    if text is None:
        return None
    own = times.TimeFormat(stated(spec.time_format), spec.zone)
    return times.instant_of_flag(f"--{flag}", text, own, spec.zone)
