"""One run of `prepare`: scans the logs, finds the version's id, builds it unless it exists, and commits it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

import pyarrow.compute as pc

from ctrmill.etl import pipeline, review
from ctrmill.etl.carried import open_held_out
from ctrmill.etl.dataframes import scan_frame
from ctrmill.etl.engines.base import Engine
from ctrmill.etl.engines.choice import find_session, open_engine
from ctrmill.etl.request import PrepareRequest
from ctrmill.etl.stages import parse, scan, vector_lengths
from ctrmill.etl.stages.reader import StartOver
from ctrmill.etl.stages.scan import Groups, ScannedLog
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.core.metadata import documents
from ctrmill.formats.core.metadata.digests import canonical, digest
from ctrmill.formats.core.storage import files
from ctrmill.formats.core.terminal import log
from ctrmill.formats.features import cells
from ctrmill.formats.features.vocabulary import read_vocabulary
from ctrmill.formats.logs.applying.inspection import inspect_groups
from ctrmill.formats.logs.opening.frames import Frame, PathsOrFrame
from ctrmill.formats.logs.source import find_files
from ctrmill.formats.store import leases
from ctrmill.formats.store.manifest import ID_SCHEME, SEQUENCE_SCHEME, Manifest
from ctrmill.formats.store.table_inputs import earlier_inputs
from ctrmill.formats.store.versions import ID_DIGITS, MANIFEST, Version, commit

_FLAGS = "the training logs", "--valid", "--test"


def run(
    request: PrepareRequest, groups: Sequence[PathsOrFrame], spark: Any, master: str | None
) -> tuple[Version, bool]:
    """Return the version, and whether it had to be built. `groups` are the logs to split, then valid's and test's."""
    store = request.store
    if not groups[0]:
        raise UsageError("No logs were given.")
    if files.info(store).is_file or files.exists(files.join(store, MANIFEST)):
        raise UsageError(f"{store} is a file or a version. --out names a store: a folder that holds versions.")
    files.check_writable(store)
    recipe = request.recipe.unlabelled() if request.reading.unlabelled else request.recipe
    request.settings.check(recipe)
    held = [version.path for version in (request.parent, *request.carry) if version]
    with leases.in_use(*held), open_engine(spark or find_session(groups), master, store) as engine:
        scanned = _scan(request, engine, groups)  # by the whole recipe, as unlabelled logs may still have the columns
        request = replace(request, recipe=recipe)
        if recipe.vectors:
            lengths = vector_lengths.measure([*chain(*scanned)], request.row_recipe)
            request = replace(request, recipe=recipe.with_lengths(lengths))
        while True:
            try:
                version, built = _publish(request, engine, scanned)
                break
            except StartOver as instead:
                log.info(instead.reason)
                request = replace(request, settings=replace(request.settings, **instead.settings))
    review.review(version)
    return version, built


def _scan(request: PrepareRequest, engine: Engine, groups: Sequence[PathsOrFrame]) -> Groups:
    recipe, reading = request.row_recipe, request.reading
    named = [[] if isinstance(each, Frame) else each for each in groups]
    found = [find_files(each, reading, sidecars=recipe.plain_text) if each else [] for each in named]
    inspect = partial(inspect_groups, recipe=recipe, reading=reading, fitted=request.parent is not None)
    opened = inspect(found)
    for flag, given, kept in zip(_FLAGS, found, opened, strict=False):
        if given and not kept:
            raise UsageError(_held_out_twice(f"{given[0]}, like all the rest of {flag},"))
    scanned = iter(scan.scan_logs(engine, [*chain(*opened)]))
    needed = None if reading.columns or reading.skip_columns else recipe.inputs

    def of_frame(frame: Frame) -> ScannedLog:
        find_files(frame, reading)  # refuses the flags that a frame cannot take
        return scan_frame(engine, frame, lambda head: inspect([find_files(head, reading)])[0], needed)

    own, *others = (
        [of_frame(group)] if isinstance(group, Frame) else [*islice(scanned, len(logs))]
        for group, logs in zip(groups, opened, strict=True)
    )
    carried = scan.scan_logs(engine, [*open_held_out(request.carry, recipe)]) if request.carry else []
    return [[*(replace(each, carried=True) for each in carried), *own], *others]


def _publish(request: PrepareRequest, engine: Engine, given: Groups) -> tuple[Version, bool]:
    groups = _without_counted(request, given)
    _refuse_shared(groups)
    if request.parent and all(each.carried for each in groups[0]):
        log.warning(f"No log is new, so the result is {request.parent.manifest.id} itself.")
        return request.parent, False
    if not any(each.rows for each in chain(*groups) if not each.carried):
        names = [each.name for each in given[0] if not each.carried]
        raise DataError(f"There are no rows in {', '.join(names[:3])}. Check the logs.")
    request = request.with_threshold(sum(each.rows for each in groups[0]))
    version_id = _version_id(request, groups)
    folder = files.join(request.store, version_id)
    with leases.in_use(folder):
        published = files.exists(files.join(folder, MANIFEST))
        whole = _if_whole(engine, folder) if published else None
        if whole and _was_stored_as_written(request, Version(folder, whole)):
            raise StartOver(parse.RESPELLING, respelled=True)
        manifest = whole or pipeline.write_files(request, engine, version_id, folder, groups)
        review.check_budget(manifest.rejected, sum(each.rows for each in manifest.inputs), request.max_rejected, folder)
        review.refuse_unreadable(manifest)
        if published and not whole:
            documents.write_json(files.join(folder, MANIFEST), manifest, checksum=True)
        commit(request.store, manifest)
        return Version.at(folder), not whole


def _held_out_twice(what: str) -> str:
    return (
        f"{what} is also given as --valid or --test, so the model would be measured on rows that it has seen. Give "
        "each log to one split, or leave the flag out to have the logs split."
    )


def _refuse_shared(groups: Groups) -> None:
    """Refuse a frame that is given to two splits. Only the scan gives frames a digest to compare."""
    frames = [each.digest for group in groups for each in group if each.rows and each.modified is None]
    if len(set(frames)) < len(frames):
        raise UsageError(_held_out_twice("The DataFrame"))


def _without_counted(request: PrepareRequest, groups: Groups) -> Groups:
    """Leaves out the training logs that an ancestor counted. Held-out ones that it counted are refused."""
    lineage = () if request.settings.frozen else request.lineage
    counters = {each: ancestor.id for ancestor in lineage for each in ancestor.inputs if each.split in (None, "train")}
    by_digest = {each.digest: each for each in counters}
    same, rewritten = earlier_inputs([each.table_file for each in chain(*groups) if each.table_file], counters)
    for path, gone in islice(rewritten.items(), 1):
        raise DataError(
            f"{path} may hold rows that version {counters[gone]} counted: their file, {gone.path}, has since been "
            "compacted, rewritten or deleted. Choose only new partitions with --where, or leave out --parent to "
            "count the whole table afresh."
        )
    result: list[list[ScannedLog]] = [[] for _ in groups]
    for index, group in enumerate(groups):
        for each in group:
            if not (each.rows and (earlier := same.get(each.name) or by_digest.get(each.digest))):
                result[index].append(each)
                continue
            cause = f"it has the same content as {earlier.path}, which version {counters[earlier]} counted"
            if index:
                raise UsageError(f"{each.name} cannot be held out: {cause}. Give {_FLAGS[index]} a newer log.")
            if each.name not in same:
                log.warning(f"{each.name} is left out: {cause}.")
    if same:
        log.info(f"{len(same):,} of the table's files are left out, as earlier versions counted them.")
    return result


def _was_stored_as_written(request: PrepareRequest, version: Version) -> bool:
    """Whether an earlier release gave this id to a version that holds values which are now respelled."""
    odd = pc.match_substring_regex(pc.field("value"), cells.ODDLY_SPELLED)
    earlier = version.recipe.as_written and not (request.recipe.as_written or request.recipe.plain_text)
    return earlier and len(read_vocabulary(version.vocabulary, odd)) > 0


def _version_id(request: PrepareRequest, groups: Groups) -> str:
    # A child takes `as_written` from its parent, whose id stands for it.
    recipe = replace(request.recipe, as_written=False) if request.parent else request.recipe
    identity = [
        ID_SCHEME,
        [[each.digest for each in group] for group in groups],
        canonical(recipe, "recipe"),
        canonical(request.reading, "reading"),
        canonical(request.settings, "prepare"),
        request.parent and request.parent.manifest.id,
        *([SEQUENCE_SCHEME] if recipe.sequences else []),
    ]
    return digest(identity)[:ID_DIGITS]


def _if_whole(engine: Engine, folder: str) -> Manifest | None:
    """The manifest of a published version; or None, with a warning, if it or one of its files is damaged."""
    try:
        version = Version.at(folder)
    except DataError:
        damaged = [MANIFEST]
    else:
        damaged = scan.damaged_files(engine, version)
    if damaged:
        log.warning(f"{folder}/{damaged[0]} is missing or damaged, so the version is built again.")
    return None if damaged else version.manifest
