"""One day, from its logs to an export.

Every step finds what a killed run of it left: `prepare` its version, `fit` its checkpoint, and the export its number.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ctrmill.formats.core import documents, files, terminal
from ctrmill.formats.core.digests import canonical, digest
from ctrmill.formats.core.errors import DataError, GateError, UsageError
from ctrmill.formats.features.recipe import load_recipe
from ctrmill.formats.store.describe import click_rate
from ctrmill.formats.store.versions import Version
from ctrmill.jobs.commands.compare import Compared, compare
from ctrmill.jobs.commands.evaluate import measure
from ctrmill.jobs.commands.export import export
from ctrmill.jobs.commands.fit import fit
from ctrmill.jobs.enrich import enrich
from ctrmill.jobs.nightly import checks
from ctrmill.jobs.nightly.days import Day
from ctrmill.jobs.nightly.job import Job
from ctrmill.jobs.nightly.state import Night, State
from ctrmill.jobs.prepare import prepare
from ctrmill.train.inference.export.origin import Exports
from ctrmill.train.runs.run import RECORD, Run

STORE, RUNS, ENRICHED = "store", "runs", "enriched"
_OF_THE_LINEAGE = "recipe", "min_count", "max_values", "negative_rate", "forget_after"


def _lineage(job: Job) -> str:
    """A night whose recipe or sampling differs from the last one's starts a new lineage."""
    flags = job.prepare
    recipe = load_recipe(flags.get("recipe", "criteo"), flags.get("min_count"), flags.get("max_values"))
    return digest([canonical(recipe, "recipe"), flags.get("negative_rate", 1.0)])[:16]


@dataclass
class Work:
    job: Job
    state: State  # before this night
    day: Day
    earlier: Sequence[Day]  # the finished days before it
    accept: bool  # serve its model, whatever the checks and the gate say

    def __post_init__(self) -> None:
        self.night = Night(day=self.day.name, number=self.state.next_number, stamp=self.day.stamp())
        self.exports, self.logs = Exports(self.job.serving), self.day.files

    def _note(self, **found: Any) -> None:
        self.night = replace(self.night, **found)

    def run(self) -> Night:
        try:
            self._run()
        except DataError as error:  # any other fault is not the day's, so it ends the run, and the next one goes on
            self._note(status="failed", reason=str(error))
        return self.night

    def _run(self) -> None:
        if not ((not self.job.enrich or self._enrich()) and self._prepare()):
            self._note(status="skipped", reason="None of its rows is new, or ready to be labelled.")
            return
        good = self.state.served[-1] if self.state.served and not self.accept else None
        if good:
            checks.check_rows(self.night, good, self.job.checks)
        if self._was_exported():
            return
        while True:  # a rollback during training changes the model to start from
            served = self._served()
            run = self._fit(served)
            if served == self._served():
                break
        self._note(run=run.name, auc=self._test_auc(run))
        if served and not self.accept and (lost := self._gate(Run.open(served), run, good)):
            self._note(status="held", reason=lost)
            return
        self._note(status="served", export=self.exports.next_number())
        documents.write_json(self.job.at(RUNS, run.name, "night.json"), State((self.night,)), sealed=True)
        for leftover in files.hidden_siblings(self.exports.at(self.exports.next_number())):
            files.remove_folder(leftover)
        export(run.folder.location, out=self.job.serving, plugin=self.job.plugin, **self.job.export)

    def _enrich(self) -> bool:
        job, broken = self.job, {night.day for night in self.state.nights if night.status == "failed"}
        earlier = [day for day in self.earlier if day.name not in broken][::-1][: job.history][::-1]
        before = next((night for night in reversed(self.state.nights) if night.next_since), None)
        late = before and before.day not in {day.name for day in self.earlier}  # a later day was done first
        since = None if late or not before else before.next_since
        logs = [path for day in earlier for path in day.files] or None
        done = enrich(self.logs, out=job.at(ENRICHED), earlier=logs, since=since, overwrite=True, **job.enrich)
        self._note(next_since=None if late else done.next_since)
        self.logs = [done.path]
        return bool(done.rows)

    @property
    def _prepare_flags(self) -> dict[str, Any]:
        """Rows are held out by time, or else the gate would favour the model that has seen their neighbours."""
        flags = self.job.prepare
        timed = load_recipe(flags.get("recipe", "criteo")).time
        return {"out": self.job.at(STORE), "split_by": "time" if timed else "last-rows"} | flags

    def _prepare(self) -> bool:
        last, lineage = next(reversed(self.state.counted), None), _lineage(self.job)
        parent = last.version if last and last.lineage == lineage else None
        if last and not parent:
            terminal.log.info("The recipe has changed, so counting starts anew. The model keeps what still applies.")
        flags = {"forget_after": 0} | self._prepare_flags
        done = prepare(self.logs, parent=parent and self.job.at(STORE, parent), **flags)
        if done.version == parent:
            return False
        if not done.rows["test"]:
            raise DataError("It has no test rows to judge a model on. Check its logs, and `split` under [prepare].")
        manifest = Version.at(done.path).manifest
        rows, rate = sum(each.rows for each in manifest.inputs), click_rate(manifest)
        self._note(lineage=lineage, version=done.version, rows=rows, click_rate=rate, ids=done.ids)
        return True

    def _was_exported(self) -> bool:
        """Whether a killed run got as far as this night's export, which may even have been rolled back since."""
        for origin in map(self.exports.origin, self.exports.numbers()):
            path = self.job.at(RUNS, origin.run, "night.json")
            if origin.datasets[-1] == self.night.version and files.exists(path):
                (self.night,) = documents.read_json(State, path, State.layout).nights
                return True
        return False

    def _served(self) -> str | None:
        """The folder of the run that is being served."""
        if not (numbers := self.exports.numbers()):
            return None
        if files.exists(files.join(folder := self.job.at(RUNS, self.exports.origin(numbers[-1]).run), RECORD)):
            return folder
        if self.accept:
            return None
        raise UsageError(
            f"{self.job.serving}/{numbers[-1]} is being served, but its run is not at {folder}. Copy it there, or run "
            "once with --accept to train a new model and serve it unchecked."
        )

    def _fit(self, served: str | None) -> Run:
        job, night = self.job, self.night
        before = [each for each in self.state.served if each.lineage == night.lineage][::-1][: job.window - 1]
        versions = [job.at(STORE, str(each.version)) for each in (*before, night)]
        model = documents.read_toml(path, "models") if "/" in (path := job.fit.get("model", "")) else None
        request = digest(
            [[each.rpartition("/")[2] for each in (*versions, served or "")], job.fit | {"model": model or path}]
        )
        name = f"{night.number:05d}-{re.sub(r'(?a)[^0-9A-Za-z-]+', '_', night.day)[:60]}-{request[:6]}"
        flags = {key: value for key, value in job.fit.items() if not (served and key == "vectors")}
        return Run.open(
            fit(versions, out=job.at(RUNS, name), resume=True, warm_start=served, plugin=job.plugin, **flags).path
        )

    def _test_auc(self, run: Run) -> float | None:
        """Also draws the run's report."""
        job, own = self.job, self.job.at(STORE, str(self.night.version))
        place = job.fit.get("towers"), job.plugin, job.fit.get("device", "auto")
        found = measure(run, None, "test", None, None, *place)
        return (measure(run, own, "test", None, None, *place) if run.record.data[1:] else found).auc

    def _gate(self, served: Run, run: Run, good: Night | None) -> str | None:
        """Why the new model is not to be served, if it is not. Neither model has seen the day's test rows."""
        datasets = [self.job.at(STORE, str(self.night.version))]
        own, other = Version.at(datasets[0]).manifest, served.encoding.manifest
        if not own.descends_from(other):  # the same rows once more, as the served model's recipe encodes them
            flags = {key: value for key, value in self._prepare_flags.items() if key not in _OF_THE_LINEAGE}
            datasets.insert(0, prepare(self.logs, vocabulary=self.job.at(STORE, other.id), **flags).path)
        try:
            found, lost = (
                compare(
                    served.folder.location,
                    run.folder.location,
                    datasets,
                    gate=True,
                    plugin=self.job.plugin,
                    **self.job.gate,
                ),
                None,
            )
        except GateError as error:
            assert isinstance(error.result, Compared)
            found, lost = error.result, str(error)
        self._note(served_auc=found.auc.a)
        if good:
            checks.check_served_auc(self.night, good, self.job.checks)
        return lost
