"""Removes the exports, runs and versions that a job no longer needs. It is safe to kill, and to run again."""

import re

from ctrmill.formats.core.storage import files
from ctrmill.formats.core.storage.folders import WorkingCopy
from ctrmill.formats.store import gc
from ctrmill.formats.store.versions import read_tags, version_ids, write_tag
from ctrmill.jobs.nightly.job import ENRICHED, RUNS, STORE, Job
from ctrmill.jobs.nightly.state import JobState
from ctrmill.train.inference.export.origin import Exports
from ctrmill.train.runs.run import RECORD

_RUN, _TAG = re.compile(r"\d{5,}-.*-[0-9a-f]{6}"), re.compile(r"night-\d+")  # what has other names is the user's


def _clear_temporaries(folder: str) -> None:
    for name in (entry.base_name for entry in files.children(folder) if files.is_temporary(entry.base_name)):
        WorkingCopy(folder).remove(name)


def prune(job: Job, state: JobState) -> None:
    """Delete what `[keep]` does not cover. The exports that `rollback` can restore keep their runs and versions."""
    exports, store = Exports(job.serving), job.at(STORE)
    kept = exports.history()[: job.keep.exports]
    whole = exports.numbers()
    for number in sorted(set(exports.taken()) - set(kept)):
        if _RUN.fullmatch(exports.origin(number).run) if number in whole else kept and number < kept[0]:
            exports.remove(number)
    exported = {exports.origin(number).run for number in kept}
    runs = {*exported, *[night.run for night in state.nights if night.run][-job.keep.runs :]}
    folder = WorkingCopy(job.at(RUNS))
    for name in (name for name in folder.names() if _RUN.fullmatch(name) and name not in runs):
        if int(name.partition("-")[0]) < state.next_number:  # or else a killed night will go on from its checkpoint
            folder.remove(f"{name}/{RECORD}", name)
    WorkingCopy(job.out).remove(ENRICHED)
    _clear_temporaries(job.out)

    needed = [*state.counted[-job.keep.days :], *job.replayed(state), *state.unserved, *state.uncarried]
    needed += [night for night in state.nights if night.run in exported]
    present = version_ids(store)
    tags = {night.tag: night.version for night in needed if night.version in present}
    if tags:
        for tag, version in (tags | {"latest": state.counted[-1].version}).items():
            write_tag(store, tag, str(version))
        for tag in (tag for tag in read_tags(store) if _TAG.fullmatch(tag) and tag not in tags):
            files.delete(files.join(store, "tags", tag))
        gc.collect(store, 1, True)
