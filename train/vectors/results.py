"""The results of `evaluate` and `export` for a word2vec run. Importing them loads no TensorFlow."""

from dataclasses import dataclass
from typing import Literal

from rich.console import Group
from rich.text import Text

from ctrmill.formats.core import terminal


@dataclass(frozen=True)
class AnalogySection:
    name: str
    questions: int
    answered: int
    accuracy: float | None


@dataclass(frozen=True)
class VectorScores:
    kind: Literal["pairs", "analogies"]
    questions: int
    answered: int  # those whose words all have vectors. No other counts
    spearman: float | None = None
    accuracy: float | None = None
    sections: tuple[AnalogySection, ...] = ()

    def __rich__(self) -> Group:
        measure, value = (
            ("Spearman correlation", self.spearman) if self.kind == "pairs" else ("Accuracy", self.accuracy)
        )
        summary = terminal.plain(
            f"{measure} {terminal.cell(value)}, on the {self.answered:,} of {self.questions:,} {self.kind} "
            "whose words all have vectors."
        )
        rows = [(each.name, each.questions, each.answered, each.accuracy) for each in self.sections]
        header = ("section", "questions", "answered", "accuracy")
        return Group(terminal.table(header, rows), summary) if len(rows) > 1 else Group(summary)


@dataclass(frozen=True)
class ExportedVectors:
    path: str
    words: int
    width: int
    files: tuple[str, ...]

    def __rich__(self) -> Text:
        return terminal.plain(f"Wrote {self.words:,} vectors of {self.width} to {self.path}: {', '.join(self.files)}.")
