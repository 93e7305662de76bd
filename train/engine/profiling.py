"""--profile: a TensorBoard trace of some steps, and where their time went.

Ops run side by side, so each moment of a step is shared equally among the ops that are running then. The phases thus
add up to the step's time on the clock.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.tsl.profiler.protobuf import xplane_pb2

from ctrmill.formats.core import terminal
from ctrmill.train.engine.loop import Loop, Throughput
from ctrmill.train.engine.timings import Op, Profile

STEPS, OPS = 20, 10
_MARK = "train"
# The sums of a backward pass have no scope.
_PHASE = re.compile(r"(?:^|/)(?:(lookup|dense|merge|update)(?:_\d+)?/|AddN)")
_TOWER = re.compile(r"(?<=lookup|update)_\d+|(?<=dense|merge)_\d+")  # each use of a scope gets a number


def _phase(op: str) -> str:
    found = _PHASE.search(op)
    return (found[1] or "dense") if found else "other"


def shares(spans: NDArray[np.int64]) -> NDArray[np.float64]:
    """Give the length of each [start, end), with every moment divided among the spans that cover it."""
    moments, places = np.unique(spans, return_inverse=True)
    starts, ends = places.reshape(spans.shape).T
    running = np.cumsum(np.bincount(starts, minlength=len(moments)) - np.bincount(ends, minlength=len(moments)))
    each = np.append(0.0, np.cumsum(np.diff(moments) / np.maximum(running[:-1], 1)))
    return np.asarray(each[ends] - each[starts])


def _op_seconds(trace: Path, steps: Sequence[float]) -> dict[str, float]:
    """Sum a trace's seconds by `name:Type` of op. `steps` has each step's seconds, to leave validations out."""
    names, spans, ends = [], [], []
    for plane in xplane_pb2.XSpace.FromString(trace.read_bytes()).planes:
        if plane.name.startswith("/device:GPU:0"):
            terminal.log.warning(
                "For ops on a GPU, the profile has the time to launch them. The trace has the kernels."
            )
        for line in plane.lines if plane.name == "/host:CPU" else ():
            for event in line.events:
                about, start = plane.event_metadata[event.metadata_id], line.timestamp_ns + event.offset_ps // 1000
                if about.name == _MARK:
                    ends.append(start + event.duration_ps // 1000)
                elif about.display_name and about.name.endswith(f":{about.display_name}"):
                    names.append(_TOWER.sub("", about.name))
                    spans.append((start, start + event.duration_ps // 1000))
    times = np.array(spans, np.int64).reshape(-1, 2)
    within = np.zeros(len(times), bool)
    for end, seconds in zip(sorted(ends), steps, strict=False):
        within |= (times[:, 0] >= end - int(seconds * 1e9)) & (times[:, 1] <= end)
    ops, index = np.unique(np.array(names, str)[within], return_inverse=True)
    return dict(zip(ops.tolist(), (np.bincount(index, shares(times[within])) / 1e9).tolist(), strict=True))


def _summary(folder: Path, steps: Sequence[float], total: Throughput) -> Profile:
    trace = max(folder.glob("plugins/profile/*/*.xplane.pb"), key=lambda path: path.stat().st_mtime)
    ops = {name: 1000 * seconds / len(steps) for name, seconds in _op_seconds(trace, steps).items()}
    # The feed gets ahead while the graph is built, so only the whole run shows whether it keeps up.
    phases = {"input": 1000 * total.waiting / total.steps}
    for name in ("lookup", "dense", "merge", "update"):
        phases[name] = sum((time for op, time in ops.items() if _phase(op) == name), 0.0)
    phases["other"] = max(0.0, 1000 * sum(steps) / len(steps) + phases["input"] - sum(phases.values()))
    costliest = sorted(ops, key=lambda name: -ops[name])[:OPS]
    return Profile(len(steps), str(trace), phases, tuple(Op(name, _phase(name), ops[name]) for name in costliest))


@contextmanager
def profiled(loop: Loop, folder: Path) -> Iterator[list[Profile]]:
    """Trace the steps that follow the loop's first. Afterwards the list holds their profile, if there were any."""
    found: list[Profile] = []
    busy: list[float] = []  # after each step: the seconds so far, but for those spent waiting
    before = loop.after_step
    loop.network.whole_step = False  # as one program, it would show no phases

    with ExitStack() as tracing, ExitStack() as step:

        def after_step(total: Throughput) -> None:
            step.close()
            before(total)
            if len(busy) > STEPS:
                return
            if not busy:
                tracing.enter_context(tf.profiler.experimental.Profile(str(folder)))
            busy.append(total.seconds - total.waiting)
            if len(busy) > STEPS:
                tracing.close()
            else:
                step.enter_context(tf.profiler.experimental.Trace(_MARK, step_num=loop.state.step + 1, _r=1))

        loop.after_step = after_step
        yield found
    if len(busy) > 1:
        found.append(_summary(folder, np.diff(busy).tolist(), loop.total))
    else:
        terminal.log.warning("There is no profile: the first step builds the graph, and no other followed it.")
