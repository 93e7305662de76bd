"""The result of --profile. It is part of `fit`'s result, so it imports no TensorFlow."""

from dataclasses import dataclass

from rich.console import Group

from ctrmill.formats.core import terminal


@dataclass(frozen=True)
class Op:
    name: str
    phase: str
    milliseconds: float  # a step, over all towers


@dataclass(frozen=True)
class Profile:
    steps: int  # that were traced
    trace: str
    milliseconds: dict[str, float]  # a step, by phase
    ops: tuple[Op, ...]  # the costliest first

    def __rich__(self) -> Group:
        whole = sum(self.milliseconds.values())
        phases = [(name, time, f"{time / whole:4.0%}") for name, time in self.milliseconds.items()]
        ops = [(op.name, op.phase, op.milliseconds, f"{op.milliseconds / whole:4.0%}") for op in self.ops]
        return Group(
            terminal.plain(f"\nA step takes {whole:.3g} ms while it is traced (the mean of {self.steps})."),
            terminal.table(("phase", "ms", "share"), phases),
            "",
            terminal.table(("costliest ops", "phase", "ms", "share"), ops),
            terminal.plain(f"The trace, for TensorBoard, is {self.trace}"),
        )
