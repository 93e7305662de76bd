"""Scores vectors on a file of rated word pairs, or of analogies. The rules are gensim's, so its figures compare."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.core.storage import files
from ctrmill.train.data.fields import Ids
from ctrmill.train.runs.run import Run
from ctrmill.train.tasks.correlation import spearman
from ctrmill.train.vectors.results import AnalogySection, VectorScores
from ctrmill.train.vectors.trained import WordVectors, unit

CANDIDATES = 300_000  # the commonest values: a question about any other is skipped
MAX_BYTES = 64 << 20
_SCORES = 1 << 24  # held at once

_FORMS = "A line holds two words and their rating, or the four words of an analogy"


@dataclass(frozen=True)
class _Question:
    line: int
    section: str
    cells: list[str]


def _questions(path: str) -> Iterator[_Question]:
    if not (found := files.info(path)).is_file or found.size > MAX_BYTES:
        raise UsageError(f"{path} is not a file of word pairs or analogies, of at most {MAX_BYTES >> 20} MB. {_FORMS}.")
    try:
        text = files.read_bytes(path).decode("utf-8-sig")
    except UnicodeError as error:
        raise DataError(f"{path} is not UTF-8 text: {error}. Save it as UTF-8.") from None
    section = ""
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if line.startswith(": "):
            section = line[2:].strip()
        elif line and not line.startswith("#"):
            separator = "\t" if "\t" in line else None if len(line.split()) > 2 and line.count(",") < 2 else ","
            yield _Question(number, section, [cell.strip() for cell in line.split(separator)])


def _rating(question: _Question) -> float:
    try:
        return float(question.cells[2])
    except ValueError:
        return math.nan


def _places(vectors: WordVectors, questions: list[_Question], words: int) -> tuple[Ids, NDArray[np.bool_]]:
    """Look up each word as written or else in lower case. Also gives a mask of the questions that can be answered."""
    written = [cell for question in questions for cell in question.cells[:words]]
    exact, lower = vectors.places(written), vectors.places([word.lower() for word in written])
    places = np.where((exact >= 0) & (exact < CANDIDATES), exact, lower).reshape(-1, words)
    return places, np.asarray(((places >= 0) & (places < CANDIDATES)).all(1))


def _pairs(vectors: WordVectors, questions: list[_Question], path: str) -> VectorScores:
    questions = questions[math.isnan(_rating(questions[0])) :]  # a header
    ratings = np.array([_rating(question) for question in questions])
    for bad in np.flatnonzero(~np.isfinite(ratings))[:1]:
        raise DataError(
            f"{path}, line {questions[bad].line}: {questions[bad].cells[2]!r:.40} is not a rating. {_FORMS}."
        )
    places, known = _places(vectors, questions, 2)
    first, second = (unit(vectors.at(column)) for column in places[known].T)
    found = spearman((first * second).sum(1), ratings[known])
    return VectorScores("pairs", len(questions), int(known.sum()), spearman=found)


def _analogies(vectors: WordVectors, questions: list[_Question]) -> VectorScores:
    """Answer each `a b c d` with the value nearest to b − a + c, apart from those three, and count the right ones."""
    places, known = _places(vectors, questions, 4)
    matrix = unit(vectors.at(np.arange(min(len(vectors), CANDIDATES))))
    right, asked, step = np.zeros(len(questions), bool), np.flatnonzero(known), _SCORES // len(matrix)
    for start in range(0, len(asked), step):
        own = asked[start : start + step]
        a, b, c, d = places[own].T
        scores = (matrix[b] - matrix[a] + matrix[c]) @ matrix.T
        np.put_along_axis(scores, places[own, :3], -np.inf, 1)
        right[own] = scores.argmax(1) == d

    def tally(rows: list[int] | slice) -> tuple[int, int, float | None]:
        answered = int(known[rows].sum())
        return len(known[rows]), answered, int(right[rows].sum()) / answered if answered else None

    members: dict[str, list[int]] = {}
    for row, question in enumerate(questions):
        members.setdefault(question.section, []).append(row)
    count, answered, accuracy = tally(slice(None))
    sections = tuple(AnalogySection(name, *tally(rows)) for name, rows in members.items())
    return VectorScores("analogies", count, answered, accuracy=accuracy, sections=sections)


def evaluate(run: Run, file: files.Location | None) -> VectorScores:
    if file is None:
        raise UsageError(f"A word2vec run is scored on a file of word pairs or analogies: name one. {_FORMS}.")
    path = files.absolute(file)
    questions = list(_questions(path))
    if not questions:
        raise DataError(f"{path} holds no questions. {_FORMS}.")
    width = len(questions[0].cells)
    for question in questions:
        if len(question.cells) != width or width not in (3, 4):
            raise DataError(
                f"{path}, line {question.line} has {len(question.cells)} fields. {_FORMS}; a file, one kind."
            )
    scores = _pairs(WordVectors(run), questions, path) if width == 3 else _analogies(WordVectors(run), questions)
    if not scores.answered:
        terminal.log.warning(f"{path} was read as {scores.kind}, and none has vectors for all its words. {_FORMS}.")
    return scores
