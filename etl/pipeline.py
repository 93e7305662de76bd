"""Runs the stages of `prepare` in order: parse, count, number, encode, write."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain, pairwise

import numpy as np

from ctrmill.etl import review
from ctrmill.etl.engines.base import Engine
from ctrmill.etl.request import PrepareRequest, PrepareSettings
from ctrmill.etl.stages import count, encode, grouping, number, parse, sequences, time_split, write
from ctrmill.etl.stages.order import RowOrder, cut_by_file, cut_by_ratio
from ctrmill.etl.stages.reader import Reader
from ctrmill.etl.stages.scan import Groups, ScannedLog
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.core.metadata.digests import canonical
from ctrmill.formats.core.storage import files
from ctrmill.formats.core.terminal import log
from ctrmill.formats.features import classes
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.features.vocabulary import FieldSummary, Forgotten, ParentVocabulary, Ranked, write_vocabulary
from ctrmill.formats.records.parts import Part
from ctrmill.formats.store.manifest import HELD_OUT, SPLITS, Input, Manifest
from ctrmill.formats.store.versions import VOCABULARY


def write_files(request: PrepareRequest, engine: Engine, version_id: str, folder: str, groups: Groups) -> Manifest:
    """Write all of a version's files into `folder`, and return its manifest, which the caller commits."""
    recipe, settings, parent = request.recipe, request.settings, request.parent
    timed = settings.split_by == "time"
    cuts = settings.cuts(recipe)
    by_time, shares = None, _shares(settings.split, groups[0])
    if timed:
        required = request.split_by_given or bool(recipe.item and any(groups[1:]))  # last-events takes no --valid
        by_time = time_split.find(engine, groups[0], recipe, settings.split, cuts, required)
    order, logs = _order(replace(settings, split=shares), groups, by_time), [*chain(*groups)]
    mixed = order.random or timed or settings.split_by == "last-events" or bool(recipe.group and max(shares) < 1)
    inputs = tuple(_inputs(groups, replace(order, random=mixed)))
    rejected: list[Part] = []
    if recipe.sequences:
        groups, summary, rejected = sequences.group(request, engine, groups, folder, by_time)
        review.report_rejected(summary, sum(each.rows for each in logs), request.max_rejected, folder)
        if not any(each.rows for each in chain(*groups)):
            raise DataError(f"Every row was rejected, so there are no sequences. See {folder}/rejected.")
        divided = replace(settings, split=(1.0, 0.0, 0.0), split_by="random", shuffle=False)
        order = _order(divided if recipe.item else settings, groups, None)
    if parent:
        _ = parent.vocabulary  # a damaged one stops the job before the long passes

    row_recipe = replace(request.row_recipe, columns=())
    if recipe.sequences:  # they have been grouped
        row_recipe = replace(row_recipe, sequences=None, time=None)
    reader, rows = Reader.of([*chain(*groups)], folder, row_recipe, request.max_rejected), sum(order.sizes)
    cells = max(rows * len(recipe.looked_up), reader.size // 4 if recipe.lists else 0)
    ranges = count.ranges_for(cells, parent)
    may_respell = settings.respelled or recipe.plain_text or bool(recipe.sequences)
    placed, keep = None, settings.keep_held_out
    if recipe.group:
        order, by_group, placed = grouping.place(engine, groups, reader, settings, order)
        by_time = by_time and replace(by_time, cuts=by_group.cuts)
    row_times = None if recipe.sequences else by_time  # events have been divided already
    parsed = parse.parse_logs(engine, reader, recipe, order, ranges, row_times, may_respell, keep, placed)
    for each in logs:
        each.check_unchanged()
    summary = parsed.summary
    review.report_rejected(summary, rows, request.max_rejected, folder)
    rejected += parsed.rejected

    buckets, ranked = _count(request, engine, folder, parsed, ranges)
    statistics = parent.manifest.statistics if parent else summary.totals.fit(recipe)
    statistics = statistics | classes.fit(recipe.classes, summary.totals.class_rows, statistics, settings.frozen)
    before, lost_ids = _inherited(request, buckets)
    path = files.join(folder, VOCABULARY)
    vocabulary = write_vocabulary(path, recipe, statistics, summary.totals, ranked, before, request.calendars)
    if lost_ids:
        log.info(f"{lost_ids:,} values were not seen in {settings.forget_after} versions, and lose their ids.")
    distinct = {name: sum(int(each.distinct[i]) for each in buckets) for i, name in enumerate(recipe.counted)}

    schema = recipe.schema
    ragged_bytes = 2 * summary.ragged_bytes // rows
    parts = settings.parts, settings.eval_parts, settings.eval_parts
    shared = {*recipe.shares, *recipe.shares.values()}
    rare_ids = {
        each.name: each.rare_id for each in vocabulary.fields if each.name in shared and each.rare_id is not None
    }
    plan = write.plan(folder, schema, settings.format, vocabulary.ids, order, parts, ragged_bytes, rare_ids)
    encoding = encode.Encoding(vocabulary.encoding, recipe, statistics, vocabulary.fields, plan)
    if number.fits_memory(buckets):
        written = encoding.write_from_memory(engine, parsed)
    else:
        written = encoding.write_by_join(engine, parsed, vocabulary.ids, rows)
    since, held_out = by_time.since if by_time else {}, sorted(summary.held_out, key=lambda part: part.path)
    manifest = Manifest(
        id=version_id,
        format=settings.format,
        schema=schema,
        ids=vocabulary.ids,
        encoding=vocabulary.encoding,
        negative_rate=settings.negative_rate,
        recipe=canonical(recipe, "recipe"),
        statistics=statistics,
        settings=canonical(settings, "prepare") | {"reading": canonical(request.reading, "reading")},
        fields=tuple(_completed(each, recipe, distinct, written) for each in vocabulary.fields),
        inputs=inputs,
        lineage=request.lineage,
        numbering=parent.manifest.numbering + bool(lost_ids) if parent else 0,
        rejected=sum(part.rows for part in rejected),
        splits={name: replace(split, since=since.get(name)) for name, split in written.splits.items()},
        files=(vocabulary.file, *(each.file for each in buckets if each.file), *rejected, *held_out),
    )
    _check_present(folder, manifest)
    return manifest


def _shares(split: tuple[float, ...], logs: Sequence[ScannedLog]) -> tuple[float, ...]:
    """The splits' shares of all the rows. Those in `split` are of the new ones, as carried rows are for training."""
    if not (carried := sum(each.rows for each in logs if each.carried)):
        return split
    valid, test = (share * (1 - carried / sum(each.rows for each in logs)) for share in split[1:])
    return 1 - valid - test, valid, test


def _order(settings: PrepareSettings, groups: Groups, by_time: time_split.TimeSplit | None) -> RowOrder:
    divided, valid, test = (sum(each.rows for each in group) for group in groups)
    if settings.split_by == "last-files":
        found, needed = sum(each.rows > 0 for each in groups[0]), sum(share > 0 for share in settings.split)
        if found < needed:
            raise UsageError(f"--split-by last-files needs {needed} logs, not {found}. Try --split-by last-rows.")
        cuts = cut_by_file([each.rows for each in groups[0]], settings.split)
    else:
        cuts = by_time.sizes(divided) if by_time else cut_by_ratio(divided, settings.split)
    random = settings.split_by == "random" and max(settings.split) < 1
    return RowOrder(divided, cuts, (valid, test), random, settings.shuffle, settings.negative_rate, settings.seed)


def _count(
    request: PrepareRequest, engine: Engine, folder: str, parsed: parse.Parsed, ranges: int
) -> tuple[list[count.MergeReport], Ranked]:
    """Count values. Returns a report for each file of counts, and the values that get ids, in order."""
    recipe, settings, parent = request.recipe, request.settings, request.parent
    if not recipe.counted:
        return [], lambda _: ()
    size = min(ranges, count.ranges_for(parsed.summary.counted, parent))
    merge = count.Merge(recipe, folder, size, parent, settings.frozen, settings.forget_after, request.calendars)
    buckets, candidates = merge.run(engine, parsed.counts, ranges)
    return buckets, number.ranked(engine, recipe, candidates)


def _inherited(request: PrepareRequest, buckets: Sequence[count.MergeReport]) -> tuple[ParentVocabulary | None, int]:
    """Return the parent's vocabulary, if any, and how many of its values lose their ids under --forget-after."""
    parent, names = request.parent, request.recipe.counted
    if not parent:
        return None, 0
    lost = sum((each.forgotten for each in buckets), np.zeros((2, len(names)), np.int64))
    forgotten = {name: Forgotten(*own) for name, own in zip(names, lost.T.tolist(), strict=True)}
    vocabulary = ParentVocabulary(parent.vocabulary, parent.manifest.ids, parent.manifest.fields, forgotten)
    return vocabulary, int(lost[0].sum())


def _completed(field: FieldSummary, recipe: Recipe, distinct: dict[str, int], written: write.Written) -> FieldSummary:
    """Add to a field's summary its counts of distinct and of rare values, which later stages found."""
    if (rare := written.rare.get(field.name)) is not None:
        as_missing = field.missing_id == field.rare_id and field.name not in recipe.schema.lists
        field = replace(field, rare=rare - field.missing * as_missing)
    return replace(field, distinct=distinct.get(field.owner, 0))


def _inputs(groups: Groups, order: RowOrder) -> Iterator[Input]:
    limits = list(pairwise([0, *order.cuts, order.divided]))
    spans = pairwise(accumulate((each.rows for each in groups[0]), initial=0))
    for each, (start, stop) in zip(groups[0], spans, strict=True):
        within = (name for name, (low, high) in zip(SPLITS, limits, strict=True) if low <= start and stop <= high)
        yield each.as_input(None if order.random else next(within, None))
    for split, group in zip(SPLITS[1:], groups[1:], strict=True):
        yield from (each.as_input(split) for each in group)


def _check_present(folder: str, manifest: Manifest) -> None:
    """Raise `UsageError` if the driver cannot see a written file, as when an executor has a disk of its own."""
    sizes = {
        f"{name}/{entry.base_name}": entry.size
        for name in (*SPLITS, "counts", "rejected", HELD_OUT)
        for entry in files.children(files.join(folder, name))
    }
    for part in (*manifest.files[1:], *(part for split in manifest.splits.values() for part in split.parts)):
        if sizes.get(part.path) != part.bytes:
            raise UsageError(
                f"An executor wrote {folder}/{part.path}, but the driver does not find it, so nothing was published. "
                "Put the store where all machines reach it, such as S3 or a shared mount."
            )
