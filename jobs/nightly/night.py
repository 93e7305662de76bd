"""Takes one day from its logs to an export.

Every step finds what a killed run of it left: `prepare` its version, `fit` its checkpoint, and `unrecorded` the export.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError, GateError, StoredError, UsageError
from ctrmill.formats.core.metadata import documents
from ctrmill.formats.core.metadata.digests import digest
from ctrmill.formats.core.storage import files
from ctrmill.formats.store.describe import click_rate
from ctrmill.formats.store.versions import Version, open_version, read_tags
from ctrmill.jobs.commands.compare import Compared, compare
from ctrmill.jobs.commands.evaluate import Evaluated, measure
from ctrmill.jobs.commands.export import export
from ctrmill.jobs.commands.fit import fit
from ctrmill.jobs.enrich import enrich
from ctrmill.jobs.nightly import checks
from ctrmill.jobs.nightly.days import Day
from ctrmill.jobs.nightly.job import Flags, Job
from ctrmill.jobs.nightly.state import Night, State
from ctrmill.jobs.prepare import prepare
from ctrmill.train.inference.export.origin import Exports
from ctrmill.train.runs.inheritance import NothingFits
from ctrmill.train.runs.run import RECORD, Run
from ctrmill.train.tasks.figures import Figures
from ctrmill.train.tasks.kinds import kind_of

STORE, RUNS, ENRICHED = "store", "runs", "enriched"
_PENDING = "night.json"  # in a run that is about to be exported: the entry that its day then gets
_OF_THE_LINEAGE = "recipe", "min_count", "max_values", "negative_rate", "forget_after"


def unrecorded(job: Job, state: State) -> Iterator[Night]:
    """Find the night of a job that was killed after its export and before its entry in the state."""
    exports, recorded = Exports(job.serving), {night.run for night in state.nights if night.export}
    for run in dict.fromkeys(exports.origin(number).run for number in exports.numbers()):
        if run not in recorded and files.exists(path := job.at(RUNS, run, _PENDING)):
            yield from documents.read_json(State, path, State.layout).nights


def _metrics(tasks: Mapping[str, Figures], side: str = "") -> dict[str, Figures]:
    """Keep only each task's kind and metrics. Of paired differences, keep those of one `side`: "a" or "b"."""
    found = {name: Figures(kind=task.kind) for name, task in tasks.items()}
    for name, task in tasks.items():
        for key in (metric.key for metric in kind_of(task).metrics):
            found[name][key] = getattr(task[key], side) if side else task[key]
    return found


@dataclass
class Work:
    """Takes one day from its logs to an export, and notes in `night` what became of it."""

    job: Job
    state: State  # before this night
    day: Day
    days: Sequence[Day]  # all that are finished, in order
    accept: bool  # serve its model, whatever the checks and the gate say

    def __post_init__(self) -> None:
        self.night = Night(
            day=self.day.name, number=self.state.next_number, stamp=self.day.stamp(), job=self.job.stamp()
        )
        self.exports, self.logs, place = Exports(self.job.serving), self.day.files, self.days.index(self.day)
        self.earlier, later = self.days[:place], {day.name for day in self.days[place + 1 :]}
        self.overtaken_by = [night for night in self.state.counted if night.day in later]

    def _note(self, **found: Any) -> None:
        self.night = replace(self.night, **found)

    def _version(self, night: Night) -> str:
        return self.job.at(STORE, str(night.version))

    def run(self) -> Night:
        """Do the night, and give its entry. A fault that is not the day's is raised, and the day stays to be done."""
        try:
            self._run()
        except DataError as error:
            if isinstance(error, StoredError) and self._is_earlier(error.path):
                raise
            self._note(status="failed", reason=str(error), export=None)
        return self.night

    def _is_earlier(self, path: str) -> bool:
        """Whether `path` is within an export, or the version or run of an earlier night."""
        counted = self.state.counted
        stored = *map(self._version, counted), *(self.job.at(RUNS, str(night.run)) for night in counted)
        return any(f"{path}/".startswith(f"{folder}/") for folder in (*stored, self.job.serving))

    def _run(self) -> None:
        if not ((not self.job.enrich or self._enrich()) and self._prepare()):
            self._note(status="skipped", reason="None of its rows is new, or ready to be labelled.")
            return
        good = self.state.served[-1] if self.state.served and not self.accept else None
        if good:
            checks.check_rows(self.night, good, self.job.checks)
        number = lost = None
        while number != self.exports.next_number():  # a rollback meanwhile changes the model to start from
            number, served = self.exports.next_number(), self._served()
            self.state = self.state.withdrawing(self.exports.withdrawn())
            run = self._fit(served)
            measured = self._measure(run, None)  # which also draws its report
            self._note(run=run.name, auc=measured.auc, tasks=_metrics(measured.tasks))
            if served and not self.accept:
                lost = self._gate(Run.open(served), run)
            elif run.record.data[1:]:
                own = self._measure(run, self._version(self.night))
                self._note(auc=own.auc, tasks=_metrics(own.tasks))
        if good:
            checks.check_served_model(self.night, good, self.job.checks, measured.tasks)
        if lost:
            self._note(status="held", reason=lost)
            return
        self._note(status="served", export=number)
        documents.write_json(run.at(_PENDING), State((self.night,)), checksum=True)
        for leftover in files.hidden_siblings(self.exports.at(self.exports.next_number())):
            files.remove_folder(leftover)
        export(run.folder.location, out=self.job.serving, plugin=self.job.plugin, **self.job.export)

    def _enrich(self) -> bool:
        """Enrich the day, and tell whether it gave rows. A late day leaves `since` and `latest` as they are."""
        job, late = self.job, bool(self.overtaken_by)
        broken = {night.day for night in self.state.nights if night.status == "failed"}
        earlier = [day for day in self.earlier if day.name not in broken][::-1][: job.history][::-1]
        starts = [night.next_since for night in self.state.nights if night.next_since and night.day not in broken]
        flags: Flags = job.enrich | {"out": job.at(ENRICHED), "overwrite": True}
        flags |= {"earlier": [path for day in earlier for path in day.files] or None}
        since = starts[-1] if starts and not late else None
        if late:
            flags["latest"] = None
        done = enrich(self.logs, since=since, **flags)
        # One row from the far future would have every later day skipped. Rows that wait for their labels are no fault.
        if since and done.next_since == since and not done.held_back:
            if not self.accept:
                raise DataError(
                    f"None of its rows is later than {since}, where the days before it end. If one of those has a "
                    "wrong time, mend its log, and run once with --accept."
                )
            done = enrich(self.logs, **flags)
        self._note(next_since=None if late else done.next_since)
        self.logs = [done.path]
        return bool(done.rows)

    @property
    def _prepare_flags(self) -> Flags:
        """The flags of `prepare`. The last rows are held out, or the gate would favour the newer model."""
        usual = {"out": self.job.at(STORE), "split_by": "time" if self.job.recipe().time else "last-rows"}
        return usual | {"forget_after": 0} | self.job.prepare

    def _lineage(self, version: str) -> str:
        return self.job.lineage(self.job.recipe().min_count or open_version(version).recipe.min_count)

    def _prepare(self) -> bool:
        last = next(reversed(self.state.counted), None)
        parent = last if last and last.lineage == self._lineage(self._version(last)) else None
        if last and not parent:
            terminal.log.info("The recipe has changed, so counting starts anew. The model keeps what still applies.")
        done = prepare(self.logs, parent=self._version(parent) if parent else None, **self._prepare_flags)
        if parent and done.version == parent.version:
            return False
        if not done.rows["test"]:
            raise DataError("It has no test rows to judge a model on. Check its logs, and `split` under [prepare].")
        manifest = Version.at(done.path).manifest
        rows, rate = sum(each.rows for each in manifest.inputs), click_rate(manifest)
        self._note(lineage=self._lineage(done.path), version=done.version, rows=rows, click_rate=rate, ids=done.ids)
        return True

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

    def _kept(self, nights: Sequence[Night]) -> list[Night]:
        """Filter `nights` down to those of this night's lineage whose versions have not been pruned."""
        tags = read_tags(self.job.at(STORE))
        return [night for night in nights if night.lineage == self.night.lineage and night.tag in tags]

    def _fit(self, served: str | None) -> Run:
        job, night = self.job, self.night
        window = [night, *reversed(self._kept(self.state.served))][: job.window]
        request = digest([[each.version for each in window], served and served.rpartition("/")[2], job.training()])
        out = job.at(RUNS, f"{night.number:05d}-{re.sub(r'[^0-9A-Za-z-]+', '_', night.day)[:60]}-{request[:6]}")
        versions = [*map(self._version, window)]
        flags: Flags = job.fit | {"out": out, "resume": files.exists(files.join(out, RECORD)), "plugin": job.plugin}
        if served:
            try:
                own = {key: value for key, value in flags.items() if key != "vectors"}
                return Run.open(fit(versions, warm_start=served, **own).path)
            except NothingFits:
                terminal.log.warning("No weight of the served model fits the job's, so training starts from nothing.")
        return Run.open(fit(versions, **flags).path)

    def _measure(self, run: Run, dataset: str | None) -> Evaluated:
        place = self.job.fit.get("towers"), self.job.plugin, self.job.fit.get("device", "auto")
        return measure(run, dataset, "test", None, None, *place)

    def _compare(self, served: Run, run: Run, datasets: list[str]) -> tuple[Compared, str | None]:
        runs = served.folder.location, run.folder.location
        flags = {key: value for key, value in self.job.fit.items() if key in ("towers", "device")} | self.job.gate
        try:
            return compare(*runs, datasets, gate=True, plugin=self.job.plugin, **flags), None
        except GateError as error:
            assert isinstance(error.result, Compared)
            return error.result, str(error)

    def _gate(self, served: Run, run: Run) -> str | None:
        """Compare the new model with the served one on test rows. Gives the reason if it loses, or None."""
        datasets = [self._version(self.night)]
        if not (related := Version.at(datasets[0]).manifest.descends_from(served.encoding.manifest)):
            datasets.insert(0, self._as_encoded_by(served))
        found, lost = self._compare(served, run, datasets)
        self._note(served_auc=found.auc.a, served_tasks=_metrics(found.tasks, "a"))
        self._note(auc=found.auc.b, tasks=_metrics(found.tasks, "b"))
        # On its own rows, a model that was last trained on an old day would win. It is to serve the newest ones.
        for newer in self._kept(self.overtaken_by)[-1:] if related and not lost else ():
            if lost := self._compare(served, run, [self._version(newer)])[1]:
                return f"On {newer.day}, which is later, {lost}"
        return lost

    def _as_encoded_by(self, served: Run) -> str:
        """Prepare the day again with the served model's recipe and vocabulary, and give that version's path."""
        flags = {key: value for key, value in self._prepare_flags.items() if key not in _OF_THE_LINEAGE}
        try:
            return prepare(self.logs, vocabulary=self.job.at(STORE, served.encoding.manifest.id), **flags).path
        except (DataError, UsageError) as error:
            raise UsageError(
                f"The served model's recipe cannot read {self.day.name}, so the gate cannot judge the new one. To "
                f"serve that unchecked, run once with --accept. {error}"
            ) from None
