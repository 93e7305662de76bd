"""One run of `prepare`: scans the logs, finds the version's id, builds it unless it exists, and commits it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from ctrmill.etl import pipeline, review
from ctrmill.etl.dataframes import scan_frame
from ctrmill.etl.engines.base import Engine
from ctrmill.etl.engines.choice import find_session, open_engine
from ctrmill.etl.request import Request
from ctrmill.etl.stages import scan, vector_lengths
from ctrmill.etl.stages.scan import Groups, ScannedLog
from ctrmill.formats.core import documents, files
from ctrmill.formats.core.digests import canonical, digest
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.core.terminal import log
from ctrmill.formats.logs.frames import Frame, PathsOrFrame
from ctrmill.formats.logs.inspection import open_logs
from ctrmill.formats.store import leases
from ctrmill.formats.store.manifest import ID_SCHEME, Manifest
from ctrmill.formats.store.versions import ID_DIGITS, MANIFEST, Version, commit


def run(request: Request, groups: Sequence[PathsOrFrame], spark: Any, master: str | None) -> tuple[Version, bool]:
    """The version, and whether it had to be built. `groups` are the logs to split, then valid's and test's."""
    store = request.store
    if not groups[0]:
        raise UsageError("No logs were given.")
    if files.info(store).is_file or files.exists(files.join(store, MANIFEST)):
        raise UsageError(f"{store} is a file or a version. --out names a store: a folder that holds versions.")
    files.check_writable(store)
    recipe = request.recipe.unlabelled() if request.reading.unlabelled else request.recipe
    request.settings.check(recipe)
    held = [request.parent.path] if request.parent else []
    with leases.in_use(*held), open_engine(spark or find_session(groups), master, store) as engine:
        scanned = _scan(request, engine, groups)  # by the whole recipe, as unlabelled logs may still have the columns
        request = replace(request, recipe=recipe)
        if recipe.vectors:
            request = replace(request, recipe=vector_lengths.measure([*chain(*scanned)], recipe))
            scanned = [[vector_lengths.read_with(each, request.row_recipe) for each in group] for group in scanned]
        version, built = _publish(request, engine, scanned)
    review.review(version)
    return version, built


def _scan(request: Request, engine: Engine, groups: Sequence[PathsOrFrame]) -> Groups:
    recipe, reading = request.row_recipe, request.reading
    opened = [open_logs(each, recipe, reading) if each and not isinstance(each, Frame) else [] for each in groups]
    scanned = iter(scan.scan_logs(engine, [*chain(*opened)]))
    return [
        [scan_frame(engine, group, recipe, reading)] if isinstance(group, Frame) else [*islice(scanned, len(logs))]
        for group, logs in zip(groups, opened, strict=True)
    ]


def _publish(request: Request, engine: Engine, given: Groups) -> tuple[Version, bool]:
    groups = _without_repeats(request, given)
    if request.parent and not groups[0]:
        log.warning(f"No log is new, so the result is {request.parent.manifest.id} itself.")
        return request.parent, False
    if not any(each.rows for group in groups for each in group):
        raise DataError(f"There are no rows in {', '.join(each.name for each in given[0][:3])}. Check the logs.")
    version_id = _version_id(request, groups)
    folder = files.join(request.store, version_id)
    with leases.in_use(folder):
        published = files.exists(files.join(folder, MANIFEST))
        whole = _if_whole(engine, folder) if published else None
        manifest = whole or pipeline.write_files(request, engine, version_id, folder, groups)
        review.check_budget(manifest.rejected, sum(each.rows for each in manifest.inputs), request.max_rejected, folder)
        if published and not whole:
            documents.write_json(files.join(folder, MANIFEST), manifest, checksum=True)
        commit(request.store, manifest)
        return Version.at(folder), not whole


def _without_repeats(request: Request, groups: Groups) -> Groups:
    """Leaves out each log whose content was given already, or was counted by an ancestor."""
    counted = {
        each.digest: f"{each.path}, which version {ancestor.id} counted"
        for ancestor in (() if request.settings.frozen else request.lineage)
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


def _version_id(request: Request, groups: Groups) -> str:
    identity = [
        ID_SCHEME,
        [[each.digest for each in group] for group in groups],
        canonical(request.recipe, "recipe"),
        canonical(request.reading, "reading"),
        canonical(request.settings, "prepare"),
        request.parent and request.parent.manifest.id,
    ]
    return digest(identity)[:ID_DIGITS]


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
