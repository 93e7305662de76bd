"""From logs to a committed version: scan, parse, count, number, encode, write."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, islice, pairwise
from typing import Any

import numpy as np

from ctrmill.etl.engines.base import Engine
from ctrmill.etl.engines.choice import open_engine
from ctrmill.etl.request import Settings
from ctrmill.etl.review import review
from ctrmill.etl.stages import count, encode, number, parse, scan, sequences, time_split, vector_lengths, write
from ctrmill.etl.stages.order import Order, cut_by_file, cut_by_ratio
from ctrmill.etl.stages.reader import Reader, Summary
from ctrmill.etl.stages.scan import ScannedLog
from ctrmill.formats.core import documents, files
from ctrmill.formats.core.digests import canonical, digest
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.core.terminal import log
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.features.vocabulary import FieldSummary, Forgotten, Parent, Ranked, write_vocabulary
from ctrmill.formats.logs.inspection import open_logs
from ctrmill.formats.logs.log import Reading
from ctrmill.formats.records.parts import Part
from ctrmill.formats.store import leases
from ctrmill.formats.store.manifest import ID_SCHEME, MAX_LINEAGE, SPLITS, Ancestor, Input, Manifest
from ctrmill.formats.store.versions import ID_DIGITS, MANIFEST, VOCABULARY, Version, commit


@dataclass(frozen=True)
class Build:
    store: str
    recipe: Recipe
    reading: Reading
    settings: Settings
    parent: Version | None
    max_rejected: float

    def run(self, groups: Sequence[Any], spark: Any, master: str | None) -> tuple[Version, bool]:
        """The version, and whether it had to be built.

        `groups` are the logs to share out, then valid's and test's. Each is a list of patterns or a Spark DataFrame.
        """
        if groups[0] == []:
            raise UsageError("No logs were given.")
        if files.info(self.store).is_file or files.exists(files.join(self.store, MANIFEST)):
            raise UsageError(f"{self.store} is a file or a version. --out names a store: a folder that holds versions.")
        files.check_writable(self.store)
        job = replace(self, recipe=self.recipe.unlabelled()) if self.reading.unlabelled else self
        self.settings.check(job.recipe)
        spark = spark or next((group.sparkSession for group in groups if not isinstance(group, list)), None)
        held = [self.parent.path] if self.parent else []
        with leases.in_use(*held), open_engine(spark, master, self.store) as engine:
            scanned = self._scan(engine, groups)
            if job.recipe.vectors:
                job = replace(job, recipe=vector_lengths.measure([*chain(*scanned)], job.recipe))
                scanned = [[vector_lengths.read_with(each, job._reads) for each in group] for group in scanned]
            version, built = job._publish(engine, scanned)
        review(version.manifest)
        return version, built

    @property
    def _reads(self) -> Recipe:
        """The recipe that rows are read by. Only a split by time needs them to have one."""
        return self.recipe if self.settings.split_by == "time" else replace(self.recipe, time=None)

    def _scan(self, engine: Engine, groups: Sequence[Any]) -> list[list[ScannedLog]]:
        patterns = (group if isinstance(group, list) else [] for group in groups)
        opened = [open_logs(each, self._reads, self.reading) if each else [] for each in patterns]
        scanned = iter(scan.scan_logs(engine, [log for logs in opened for log in logs]))
        result = [list(islice(scanned, len(logs))) for logs in opened]
        for found, group in zip(result, groups, strict=True):
            if not isinstance(group, list):
                from ctrmill.etl.dataframes import scan_frame

                found.append(scan_frame(engine, group, self._reads, self.reading))
        return result

    def _publish(self, engine: Engine, given: Sequence[Sequence[ScannedLog]]) -> tuple[Version, bool]:
        groups = self._fresh(given)
        if self.parent and not groups[0]:
            log.warning(f"No log is new, so the result is {self.parent.manifest.id} itself.")
            return self.parent, False
        if not any(each.rows for group in groups for each in group):
            raise DataError(f"There are no rows in {', '.join(each.name for each in given[0][:3])}. Check the logs.")
        version_id = self._id(groups)
        folder = files.join(self.store, version_id)
        with leases.in_use(folder):
            published = files.exists(files.join(folder, MANIFEST))
            whole = _if_whole(engine, folder) if published else None
            manifest = whole or self._manifest(engine, version_id, folder, groups)
            self._check_budget(manifest.rejected, sum(each.rows for each in manifest.inputs), folder)
            if published and not whole:
                documents.write_json(files.join(folder, MANIFEST), manifest, checksum=True)
            commit(self.store, manifest)
            return Version.at(folder), not whole

    @property
    def _lineage(self) -> tuple[Ancestor, ...]:
        if not self.parent:
            return ()
        manifest = self.parent.manifest
        lineage = Ancestor(manifest.id, manifest.encoding, manifest.inputs, manifest.numbering), *manifest.lineage
        return lineage[:MAX_LINEAGE] if self.settings.forget_after else lineage

    def _fresh(self, groups: Sequence[Sequence[ScannedLog]]) -> list[list[ScannedLog]]:
        """Leaves out each log whose content was given already, or was counted by an ancestor."""
        counted = {
            each.digest: f"{each.path}, which version {ancestor.id} counted"
            for ancestor in (() if self.settings.frozen else self._lineage)
            for each in ancestor.inputs
            if each.split in (None, "train")
        }
        result: list[list[ScannedLog]] = []
        for index, group in enumerate(groups):
            seen = {} if index else counted
            result.append([])
            for each in group:
                if each.rows and each.digest in seen:
                    log.warning(f"{each.name} is left out: it has the same content as {seen[each.digest]}.")
                    continue
                if each.rows and each.digest in counted:
                    log.warning(f"{each.name} is not held out: it has the same content as {counted[each.digest]}.")
                seen[each.digest] = each.name
                result[-1].append(each)
        return result

    def _id(self, groups: Sequence[Sequence[ScannedLog]]) -> str:
        request = [
            ID_SCHEME,
            [[each.digest for each in group] for group in groups],
            canonical(self.recipe, "recipe"),
            canonical(self.reading, "reading"),
            canonical(self.settings, "prepare"),
            self.parent and self.parent.manifest.id,
        ]
        return digest(request)[:ID_DIGITS]

    def _order(self, groups: Sequence[Sequence[ScannedLog]], by_time: time_split.TimeSplit | None) -> Order:
        settings = self.settings
        pooled, valid, test = (sum(each.rows for each in group) for group in groups)
        if settings.split_by == "last-files":
            found, needed = sum(each.rows > 0 for each in groups[0]), sum(share > 0 for share in settings.split)
            if found < needed:
                raise UsageError(f"--split-by last-files needs {needed} logs, not {found}. Try --split-by last-rows.")
            cuts = cut_by_file([each.rows for each in groups[0]], settings.split)
        else:
            cuts = by_time.sizes(pooled) if by_time else cut_by_ratio(pooled, settings.split)
        random = settings.split_by == "random" and max(settings.split) < 1
        return Order(pooled, cuts, (valid, test), random, settings.shuffle, settings.negative_rate, settings.seed)

    def _check_budget(self, rejected: int, rows: int, folder: str, reasons: str = "") -> None:
        if rejected / rows > self.max_rejected:
            raise DataError(
                f"{rejected:,} of {rows:,} rows were rejected, over the budget of {self.max_rejected * 100:g}%, so "
                f"nothing was published.{reasons}\nAll are in {folder}/rejected. Mend them, or raise --max-rejected."
            )

    def _report_rejected(self, summary: Summary, rows: int, folder: str) -> None:
        """Warns of rejected lines, or fails if they are over the budget."""
        rejected = sum(summary.rejected.values())
        reasons = "".join(
            f"\n  {times:,} × {reason} (first at {summary.examples[reason][1]})"
            for reason, times in summary.reasons.most_common(3)
        )
        self._check_budget(rejected, rows, folder, reasons)
        if rejected:
            log.warning(f"{rejected:,} of {rows:,} rows were rejected, and are in {folder}/rejected:{reasons}")

    def _manifest(
        self, engine: Engine, version_id: str, folder: str, groups: Sequence[Sequence[ScannedLog]]
    ) -> Manifest:
        """Writes all of the version's files but the manifest."""
        recipe, settings, parent = self.recipe, self.settings, self.parent
        timed = settings.split_by == "time"
        by_time = time_split.find(engine, groups[0], settings.split, *settings.cuts(recipe)) if timed else None
        order = self._order(groups, by_time)
        read = tuple(_inputs(groups, replace(order, random=order.random or timed)))
        rejected: list[Part] = []
        given = [each for group in groups for each in group]
        if recipe.sequences:
            groups, summary, rejected = sequences.group(engine, groups, recipe, folder)
            self._report_rejected(summary, sum(each.rows for each in read), folder)
            if not any(each.rows for group in groups for each in group):
                raise DataError(f"Every row was rejected, so there are no sequences. See {folder}/rejected.")
        order, scanned = self._order(groups, by_time), [each for group in groups for each in group]
        rows = sum(order.sizes)
        if parent:
            _ = parent.vocabulary  # a damaged one stops the job before the long passes
        inherited = count.stored(parent)
        cells = max(rows * len(recipe.looked_up), sum(each.size for each in scanned) // 4 * len(recipe.lists[:1]))
        ranges = max(len(inherited), count.ranges_for(cells + sum(part.rows for part in inherited)))

        parsed = parse.parse_logs(engine, Reader.of(scanned, folder), recipe, order, ranges, by_time)
        for each in given:
            each.check_unchanged()
        summary = parsed.summary
        self._report_rejected(summary, rows, folder)
        rejected += parsed.rejected

        buckets: list[count.MergeReport] = []
        ranked: Ranked = lambda _: ()  # noqa: E731
        if recipe.counted:
            buckets, candidates = count.merge(
                engine,
                parsed.counts,
                summary.counted,
                ranges,
                recipe,
                folder,
                parent,
                settings.frozen,
                settings.forget_after,
            )
            ranked = number.ranked(engine, recipe, buckets, candidates)
        statistics = parent.manifest.statistics if parent else summary.totals.fit(recipe)
        path = files.join(folder, VOCABULARY)
        lost = sum((each.forgotten for each in buckets), np.zeros((2, len(recipe.counted)), np.int64))
        forgotten = {name: Forgotten(*own) for name, own in zip(recipe.counted, lost.T.tolist(), strict=True)}
        before = Parent(parent.vocabulary, parent.manifest.ids, parent.manifest.fields, forgotten) if parent else None
        vocabulary = write_vocabulary(path, recipe, statistics, summary.totals, ranked, before)
        if lost[0].any():
            log.info(f"{lost[0].sum():,} values were not seen in {settings.forget_after} versions, and lose their ids.")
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
        since = by_time.since if by_time else {}
        manifest = Manifest(
            id=version_id,
            format=settings.format,
            schema=schema,
            ids=vocabulary.ids,
            encoding=vocabulary.encoding,
            negative_rate=settings.negative_rate,
            recipe=canonical(recipe, "recipe"),
            statistics=statistics,
            settings=canonical(settings, "prepare") | {"reading": canonical(self.reading, "reading")},
            fields=tuple(_completed(each, recipe, distinct, written) for each in vocabulary.fields),
            inputs=read,
            lineage=self._lineage,
            numbering=parent.manifest.numbering + bool(lost[0].any()) if parent else 0,
            rejected=sum(part.rows for part in rejected),
            splits={name: replace(split, since=since.get(name)) for name, split in written.splits.items()},
            files=(vocabulary.file, *(each.file for each in buckets if each.file), *rejected),
        )
        _check_present(folder, manifest)
        return manifest


def _completed(field: FieldSummary, recipe: Recipe, distinct: dict[str, int], written: write.Written) -> FieldSummary:
    """A field's summary, with what only the counting and the writing find out."""
    if (rare := written.rare.get(field.name)) is not None:
        as_missing = field.missing_id == field.rare_id and field.name not in recipe.schema.lists
        field = replace(field, rare=rare - field.missing * as_missing)
    return replace(field, distinct=distinct.get(field.owner, 0))


def _inputs(groups: Sequence[Sequence[ScannedLog]], order: Order) -> Iterator[Input]:
    limits = list(pairwise([0, *order.cuts, order.pooled]))
    spans = pairwise(accumulate((each.rows for each in groups[0]), initial=0))
    for each, (start, stop) in zip(groups[0], spans, strict=True):
        within = (name for name, (low, high) in zip(SPLITS, limits, strict=True) if low <= start and stop <= high)
        yield Input(each.name, None if order.random else next(within, None), each.rows, each.digest)
    for split, group in zip(SPLITS[1:], groups[1:], strict=True):
        yield from (Input(each.name, split, each.rows, each.digest) for each in group)


def _if_whole(engine: Engine, folder: str) -> Manifest | None:
    """The manifest of a published version, unless it or one of its files is damaged."""
    try:
        version = Version.at(folder)
    except DataError:
        damaged = [MANIFEST]
    else:
        damaged = scan.damaged_files(engine, version)
    if damaged:
        log.warning(f"{folder}/{damaged[0]} is missing or damaged, so the version is built again.")
    return None if damaged else version.manifest


def _check_present(folder: str, manifest: Manifest) -> None:
    """An executor that does not share the store's disk writes its files where nobody will find them."""
    sizes = {
        f"{name}/{entry.base_name}": entry.size
        for name in (*SPLITS, "counts", "rejected")
        for entry in files.children(files.join(folder, name))
    }
    for part in (*manifest.files[1:], *(part for split in manifest.splits.values() for part in split.parts)):
        if sizes.get(part.path) != part.bytes:
            raise UsageError(
                f"An executor wrote {folder}/{part.path}, but the driver does not find it, so nothing was published. "
                "Put the store where all machines reach it, such as S3 or a shared mount."
            )
