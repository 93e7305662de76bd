"""Measures a day's raw rows for the checks: each task's level, and each field's missing, unseen and typical values."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.etl.carried import open_held_out
from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.features import vocabulary
from ctrmill.formats.features.block import Block
from ctrmill.formats.features.encoder import Encoder
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.features.totals import Totals
from ctrmill.formats.logs.applying.blocks import read_blocks
from ctrmill.formats.logs.applying.inspection import check_logs
from ctrmill.formats.logs.finding.table_file import Found
from ctrmill.formats.logs.opening.log import Log, Reading
from ctrmill.formats.logs.reading import pieces
from ctrmill.formats.logs.source import evenly_spaced, find_files
from ctrmill.formats.store.versions import Version
from ctrmill.train.data.fields import Fields
from ctrmill.train.tasks import kinds, signals
from ctrmill.train.tasks.signals import Signal
from ctrmill.train.tasks.task import Task

SAMPLE_ROWS, SAMPLE_PIECES = 200_000, 16
ENOUGH_VALUES = 10


class _DaySample:
    """About `SAMPLE_ROWS` of the `rows` in some logs, spread evenly, as the recipe of a `version` reads them."""

    def __init__(self, logs: Sequence[Log], rows: int, recipe: Recipe, version: Version) -> None:
        manifest = version.manifest
        self._recipe, self._fields, self._totals = recipe, Fields.of(manifest), Totals()
        self._owners = {field.name: field.owner for field in manifest.fields}
        self._numbers, self._values = defaultdict[str, list[np.ndarray]](list), defaultdict[str, list[pa.Table]](list)
        encoder = Encoder(recipe, manifest.statistics, manifest.fields, vocabulary.SCHEMA.empty_table())
        # Quoted text may have line breaks, so it can only be read from its start.
        found = [each for log in logs for each in ([pieces.Piece(log)] if log.source.quoted else pieces.cut(log))]
        chosen = [found[at] for at in evenly_spaced(len(found), SAMPLE_PIECES)] if found else []
        # Not every nth row: where each request has ten rows, that might take only the first of each.
        random, share = np.random.default_rng(0), SAMPLE_ROWS * len(found) / max(rows * len(chosen), 1)
        self._batches: list[Batch] = []
        for whole in (block for piece in chosen for block in read_blocks(piece, recipe)):
            if len(block := whole.filter(random.random(len(whole)) < share)):
                self._count(block)
                self._batches.append(encoder.encode(block))

    def _count(self, block: Block) -> None:
        self._totals += Totals.of(block, self._recipe, fitting=False)
        for name in self._recipe.numeric:
            self._numbers[name].append(block.numbers(name))
        for name in (name for name in self._recipe.looked_up if name not in self._recipe.numeric):
            self._values[name].append(pa.table(block.counts(name), ["value", "count"]))

    def of_tasks(self) -> Iterator[Signal]:
        """The levels of all that a model could predict, each by its kind."""
        tasks = [Task(name, (name,)) for name in kinds.predictable(self._fields)] if self._batches else []
        for kind in kinds.bind(tasks, self._fields):
            truths = np.concatenate([kind.truths(batch) for batch in self._batches])
            present = truths[~np.isnan(truths)]
            yield from signals.share(f"share of rows with '{kind.task.name}'", "share", len(present), len(truths))
            yield from kind.signals(present)

    def of_fields(self, counts: Collection[str]) -> Iterator[Signal]:
        """Each field's share of filled rows, and each number's size. `counts` are those that `enrich` adds up."""
        totals, rows = self._totals, sum(map(len, self._batches))
        for name in self._recipe.rules:
            filled = rows - totals.missing[name] - totals.unreadable[name]
            yield from signals.share(f"share of rows with '{name}'", "share", filled, rows)
        for name, numbers in self._numbers.items():
            yield from signals.of_numbers(name, "count" if name in counts else "scale", np.concatenate(numbers))

    def known_to(self, version: Version) -> Iterator[Signal]:
        """For each field with a vocabulary, the share of its values that have an id of their own in `version`."""
        for name, tables in self._values.items():
            seen = pa.concat_tables(tables)
            distinct = seen["value"].unique()
            wanted = (pc.field("field") == self._owners[name]) & pc.field("value").isin(distinct)
            known = vocabulary.read_vocabulary(version.vocabulary, wanted, ["value"])["value"]
            counts, hits = np.asarray(seen["count"]), np.asarray(pc.is_in(seen["value"], known.combine_chunks()))
            title = f"share of '{name}' that has been seen before"
            # A minority of the rows that a few values make up, such as one large basket, is chance and no standard.
            steady = len(distinct) > 2 and (len(known) >= ENOUGH_VALUES or 2 * counts[hits].sum() > counts.sum())
            yield from signals.share(title, "known", counts[hits].sum(), counts.sum(), steady)


def measure(
    logs: Sequence[Found], rows: int, version: Version, parent: Version | None, counts: Collection[str]
) -> Iterator[Signal]:
    """Give the signals of a day's `logs`, of which `version` was made. `counts` are the numbers that `enrich` adds up.

    With no `parent` to have seen its values, the day's held-out rows show how many its own training rows have seen.
    """
    recipe, reading = replace(version.recipe, time=None), Reading(**version.manifest.settings["reading"])
    sample = _DaySample(check_logs(find_files(logs, reading), recipe, reading)[0], rows, recipe, version)
    yield from sample.of_tasks()
    yield from sample.of_fields(counts)
    if parent:
        yield from sample.known_to(parent)
    else:
        later = sum(part.rows for part in version.manifest.held_out)
        yield from _DaySample([*open_held_out([version], recipe)], later, recipe, version).known_to(version)
