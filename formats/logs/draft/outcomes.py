"""Finds the columns to predict: those that the user names, or else a guess by their names, values and places."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

import numpy as np
import pyarrow.compute as pc

from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.features import cells
from ctrmill.formats.logs.detecting.matching import name_key
from ctrmill.formats.logs.draft import evidence, ranked_lists
from ctrmill.formats.logs.draft.columns import SampledColumn

MOST_GUESSED = 3  # labels side by side at the edge of a log

_PLAIN = "labels?|click(ed)?|conver(sion|ted)|purchased?|bought|attributed"
_OTHER = "target|y|pay|paid|buy|liked?|follow(ed)?|forward(ed)?|finish(ed)?|install(ed)?|ordered|addtocart|longview"
_SURE, OUTCOME = rf"(is|has|did)?({_PLAIN})", rf"(is|has|did)?({_PLAIN}|{_OTHER})"
_GRADE = "labels?|target|y|grade|rel(evance)?"  # of a row in a ranked list
_NEGATIVE = "f", "n", "no", "false", "off", "neg", "negative", "fail", "failure", "skip", "skipped", "miss", "-"


@dataclass(frozen=True)
class Outcomes:
    """The columns to predict. `why` is the comment above them in the draft."""

    labels: Sequence[SampledColumn]
    targets: Sequence[SampledColumn]
    why: str
    other_labels: tuple[str, ...] = ()  # where the labels are a guess by position: the other columns that could be

    @property
    def names(self) -> list[str]:
        return [column.name for column in (*self.labels, *self.targets)]

    @property
    def optional(self) -> list[str]:
        """The labels and targets that many rows lack. A few empty cells are more likely faults."""
        return [each.name for each in (*self.labels, *self.targets) if not _usually_filled(each)]

    @property
    def spellings(self) -> dict[str, tuple[str, str]]:
        return {each.name: pair for each in self.labels if not is_binary(each) and (pair := _two_values(each))}

    @cached_property
    def truths(self) -> dict[str, evidence.Floats]:
        """Each label's and target's values in the sampled rows, with NaN where a row has none."""
        read = {each.name: cells.labels(each.texts, self.spellings.get(each.name, ())) for each in self.labels}
        labels = {name: np.where(values < 0, np.nan, values) for name, values in read.items()}
        return labels | {each.name: each.numbers for each in self.targets}

    @cached_property
    def scarce(self) -> list[str]:
        """The labels of which the sample has too few 0s or 1s to show a leak."""
        counts = {each.name: [np.sum(self.truths[each.name] == value) for value in (0, 1)] for each in self.labels}
        return [name for name, own in counts.items() if min(own) < evidence.LEAST_OF_A_CLASS]

    def leak(self, column: SampledColumn, by_values: bool) -> str | None:
        """Say how the column gives an outcome away, if it does, on the rows that have that outcome.

        With `by_values`, that includes rows of one value having one label.
        """
        column = column if column.is_scalar else column.lengths()
        for name in (label.name for label in self.labels if label.name not in self.scarce):
            known = ~np.isnan(self.truths[name])
            own, positive = column.only(known), self.truths[name][known] == 1
            if (auc := evidence.separation(own, positive, by_values)) > evidence.LEAKING_AUC:
                return f'alone all but gives away "{name}", with an AUC of {auc:.3f}'
            if evidence.only_on_positives(own, positive):
                return f'is filled only where "{name}" is 1'
        for target in self.targets if column.numeric else ():
            if evidence.moves_with(column.numbers, target.numbers):
                return f'alone all but gives away "{target.name}"'
        return None


def _usually_filled(column: SampledColumn) -> bool:
    return len(column.filled) > 0.95 * len(column.texts)


def is_binary(column: SampledColumn) -> bool:
    """Whether it holds 0s and 1s, but for a few faults. An amount that is mostly 0 does not."""
    if not column.is_scalar:
        return False
    values = cells.labels(column.filled)
    return bool(
        (values >= 0).any() and (values == cells.BAD_LABEL).sum() <= min(len(values) / 20, (values == 1).sum() / 5)
    )


def _two_values(column: SampledColumn) -> tuple[str, str] | None:
    """Its spellings for 0 and for 1, if it has two. Where they do not show which is which, the rarer stands for 1."""
    if not column.is_scalar:
        return None
    counts = pc.value_counts(pc.ascii_lower(column.filled))
    common = sorted(counts.to_pylist(), key=lambda each: -each["counts"])[:3] if len(counts) < 20 else []
    if len(common) < 2 or len(column.filled) - common[0]["counts"] - common[1]["counts"] > common[1]["counts"] / 20:
        return None
    pair = [each["values"] for each in common[:2]]
    if column.numeric and not column.decimal:
        lowered = pc.ascii_lower(column.texts)
        pair.sort(key=lambda value: cells.numbers(column.texts.filter(pc.equal(lowered, value)))[0])
    else:
        pair.sort(key=lambda value: not (value in _NEGATIVE or value.startswith(("no", "un"))))
    return pair[0], pair[1]


def could_be_label(column: SampledColumn) -> bool:
    """Whether the column holds 0s and 1s, or just two other values."""
    return is_binary(column) or bool(_two_values(column))


def _given(columns: Sequence[SampledColumn], names: Sequence[str], flag: str, path: str) -> list[SampledColumn]:
    fit = [each for each in columns if (could_be_label(each) if flag == "--label" else each.numeric)]
    known = {name_key(each.name): each for each in fit} | {each.name: each for each in fit}
    for name in names:
        if name not in known and name_key(name) not in known:
            kind = "0s and 1s, or of two other values" if flag == "--label" else "numbers"
            others = ", ".join(each.name for each in fit[:20]) or "none"
            raise UsageError(f"{flag}: {path} has no column '{name}' of {kind}. It has: {others}.")
    return [known.get(name) or known[name_key(name)] for name in dict.fromkeys(names)]


def find(
    columns: Sequence[SampledColumn], labels: Sequence[str], targets: Sequence[str], path: str, named: bool
) -> Outcomes:
    """The labels and targets that the user gave, or else a guess. `named` says whether the log names its columns."""
    real = _given(columns, targets, "--target", path)
    if labels:
        return Outcomes(_given(columns, labels, "--label", path), real, "What to predict.")
    columns = [each for each in columns if not any(each is target for target in real)]
    by_name = [each for each in columns if each.name_is(rf"{OUTCOME}\d?") and could_be_label(each)]
    by_name = [each for each in by_name if is_binary(each) or each.name_is(rf"{_SURE}\d?")] or by_name
    if by_name or real:
        return Outcomes(by_name, real, "What to predict: guessed by name, from the columns of two values.")
    binary = [each for each in columns if is_binary(each) and _usually_filled(each)]
    for column in (each for each in columns if each.is_scalar):
        values = sorted(column.filled.unique().to_pylist())
        if column.numeric and len(values) > 10 and column.name_is("labels?" if binary else "labels?|target|y"):
            return Outcomes([], [column], "")
        graded = column.numeric and column.name_is(_GRADE)
        if graded and ranked_lists.find(columns, column.numbers):
            return Outcomes([column], [], "What to predict.") if is_binary(column) else Outcomes([], [column], "")
        if column.name_is(_SURE):
            raise DataError(
                f"{path}: '{column.name}' seems to be the label, but holds {', '.join(values[:6]) or 'nothing':.80}. "
                "A label has two values. Pass --target to predict it as a number, or --label to name another."
            )
    if not binary:
        raise DataError(
            f"{path} has no column of 0s and 1s to predict. Name one of two other values with --label, or one of "
            "numbers with --target; or check --separator and --header."
        )
    return _guess(columns, binary, named)


def _guess(columns: Sequence[SampledColumn], binary: Sequence[SampledColumn], named: bool) -> Outcomes:
    """Pick labels among the 0/1 columns by position: they stand first or last, and several stand side by side."""
    varied = [each for each in binary if len(each.filled.unique()) > 1] or binary
    words = f"{_PLAIN}|{_OTHER}"
    guess = min(varied, key=lambda each: (not each.name_has(words), each is not columns[0], each is not columns[-1]))
    inwards = columns if guess is columns[0] else columns[::-1] if guess is columns[-1] else [guess]
    run = list(takewhile(lambda each: any(each is other for other in varied), inwards))
    alike = named and len(run) <= MOST_GUESSED and 2 * len(run) < len(columns)
    chosen = [each for each in columns if any(each is other for other in run)] if alike else [guess]
    others = tuple(each.name for each in varied if not any(each is label for label in chosen))
    others = () if guess.name_has(words) else others
    among = ", ".join(f'"{each.name}"' for each in binary[:20])
    return Outcomes(chosen, [], f"What to predict: A GUESS, among the columns of 0s and 1s: {among}.", others)
