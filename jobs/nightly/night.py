"""Takes one day from its logs to an export.

Every step finds what a killed run of it left: `prepare` its version, `fit` its checkpoint, and `unrecorded` the export.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ctrmill.etl.enrich.result import Enriched
from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError, GateError, StoredError, UsageError
from ctrmill.formats.core.metadata import documents
from ctrmill.formats.core.metadata.digests import digest
from ctrmill.formats.core.storage import files
from ctrmill.formats.store.versions import Version, open_version, version_ids
from ctrmill.jobs.commands.compare import Compared, compare
from ctrmill.jobs.commands.evaluate import Evaluated, measure
from ctrmill.jobs.commands.export import export
from ctrmill.jobs.commands.fit import fit
from ctrmill.jobs.nightly import checks, day_signals, enriching
from ctrmill.jobs.nightly.days import Day
from ctrmill.jobs.nightly.job import ENRICH_STATE, RUNS, STORE, Flags, Job
from ctrmill.jobs.nightly.state import ROWS, JobState, Night
from ctrmill.jobs.prepare import prepare
from ctrmill.train.evaluation.gate import TooFewRows
from ctrmill.train.inference.export.origin import Exports
from ctrmill.train.runs.inheritance import NothingFits
from ctrmill.train.runs.run import RECORD, Run
from ctrmill.train.tasks.figures import Figures
from ctrmill.train.tasks.kinds import kind_of
from ctrmill.train.tasks.signals import Signal, rate_name

FORGET_AFTER = 30  # nights, unless the job says otherwise
# 1 − the gate's level, shared among the tasks. At 95% for each metric, a sound night would be held every few weeks.
GATE_CHANCE = 0.01
SURE_ROWS = 12  # where so many test rows of a class are expected, chance gives under two once in 10,000 nights
_NAMED = 3  # faults, in a night's reason
_PENDING = "night.json"  # in a run that is about to be exported: the entry that its day then gets
_OF_THE_LINEAGE = "recipe", "min_count", "max_values", "negative_rate", "forget_after"


def unrecorded(job: Job, state: JobState) -> Iterator[Night]:
    """Find the night of a job that was killed after its export and before its entry in the state."""
    exports, recorded = Exports(job.serving), {night.run for night in state.nights if night.export}
    for run in dict.fromkeys(exports.origin(number).run for number in exports.numbers()):
        if run not in recorded and files.exists(path := job.at(RUNS, run, _PENDING)):
            yield from documents.read_json(JobState, path, JobState.layout).nights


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
    state: JobState  # before this night
    day: Day
    days: Sequence[Day]  # all, in order
    accept: bool  # serve its model, whatever the checks and the gate say
    before: Night | None = None  # the day's entry, if it is done again

    def __post_init__(self) -> None:
        day, place = self.day, self.days.index(self.day)
        self.exports, self.logs = Exports(self.job.serving), day.files
        self.earlier, later = self.days[:place], {each.name for each in self.days[place + 1 :]}
        self.overtaken_by = [night for night in self.state.counted if night.day in later]
        late = any(night.day in later for night in self.state.nights if night.state_run) or bool(self.overtaken_by)
        new = Night(day=day.name, number=0, stamp=day.stamp(), job=self.job.stamp(), arrived=day.arrived(), late=late)
        self.held = self.before if self.before and self.before.status == "held" else None  # so already prepared
        faults = self.before.faults if self.before and self.accept else ()
        self.taken = self.before.state_run if self.before else None  # a day that has waited stays in `enrich`'s state
        self.night = replace(self.held or new, number=self.state.next_number, faults=faults, accepted=False)

    def _note(self, **found: Any) -> None:
        self.night = replace(self.night, **found)

    def _version(self, night: Night) -> str:
        return self.job.at(STORE, str(night.version))

    def run(self) -> Night:
        """Do the night, and give its entry: served, held, skipped or failed.

        Bad data of this day makes it failed. Any other error is raised, and the day stays to be done.
        """
        try:
            self._run()
        except DataError as error:
            if self.held or (isinstance(error, StoredError) and self._is_earlier(error.path)):
                raise
            self._note(status="failed", reason=str(error), export=None, state_run=self.taken)
        return self.night

    def _is_earlier(self, path: str) -> bool:
        """Whether `path` is within an export, the state, or the version or run of an earlier night."""
        counted = self.state.counted
        stored = *map(self._version, counted), *(self.job.at(RUNS, str(night.run)) for night in counted)
        return any(
            f"{path}/".startswith(f"{folder}/") for folder in (*stored, self.job.serving, self.job.at(ENRICH_STATE))
        )

    def _run(self) -> None:
        """Do the stages in order. Raises `DataError` if the day fails."""
        if not self.held:
            enriched = self._enrich() if self.job.enrich else None
            if enriched and not enriched.rows:
                self._skip(enriched)
                return
            if not self._prepare():
                self._note(status="skipped", reason="None of its rows is new.")
                return
            found, gap = self._signals(enriched), self._days_since_counted()
            self._judge(checks.of_signals(found, self.state, self.job.checks, gap, self.night.lineage))
        number = lost = served = None
        while number != self.exports.next_number():  # a rollback meanwhile changes the model to start from
            number, served = self.exports.next_number(), self._served()
            self.state = self.state.withdrawing(self.exports.withdrawn())
            run = self._fit(served)
            measured = self._measure(run, first=not served)  # which also draws its report
            self._note(run=run.name, auc=measured.auc, tasks=_metrics(measured.tasks))
            try:
                lost = self._gate(Run.open(served), run) if served and not self.accept else None
            except TooFewRows as error:
                if not self._label_is_rare(measured):  # so the day's last labels are lost, and must not be trained on
                    raise
                lost = str(error)
        if served:
            self._judge(checks.of_served_model(self.night, self.state, self.job.checks, measured.tasks))
        else:
            self._judge(checks.of_first_model(run))
        if lost:
            self._note(status="held", reason=lost)
            return
        self._note(status="served", reason=None, export=number)
        documents.write_json(run.at(_PENDING), JobState((self.night,)), checksum=True)
        for leftover in files.hidden_siblings(self.exports.at(self.exports.next_number())):
            files.remove_folder(leftover)
        export(run.folder.location, out=self.job.serving, plugin=self.job.plugin, **self.job.export)

    def _judge(self, found: Iterable[tuple[str, str]]) -> None:
        """Note the checks that the day has failed, and raise `DataError` unless they are accepted."""
        faults = dict(found)
        self._note(faults=tuple(dict.fromkeys([*self.night.faults, *faults])))
        if faults and not self.accept:
            more = f" {len(faults) - _NAMED} more checks fail." * (len(faults) > _NAMED)
            advice = "Mend the logs; or if they are right, run once with --accept."
            raise DataError(f"{' '.join(list(faults.values())[:_NAMED])}{more} {advice}")

    def _enrich(self) -> Enriched:
        done = enriching.enrich_day(self.job, self.state, self.day, self.earlier, self.night.late, self.accept)
        if done.events == 0:
            raise DataError("It has no rows. Check its logs.")
        self._note(next_since=None if self.night.late else done.next_since, state_run=done.state_run or self.taken)
        self.logs = [done.path]
        return done

    def _skip(self, enriched: Enriched) -> None:
        if enriched.events and enriched.held_back:  # once the state has them, they are not counted again
            self._judge(checks.of_signals([Signal(ROWS, "rows", enriched.events)], self.state, self.job.checks, 1))
        waiting = f"Its rows wait for their labels, from {enriched.held_by}."
        self._note(status="skipped", reason=waiting if enriched.held_back else "None of its rows is new.")

    @property
    def _prepare_flags(self) -> Flags:
        """The flags of `prepare`. The last rows are held out, or the gate would favour the newer model."""
        usual = {"out": self.job.at(STORE), "split_by": "time" if self.job.recipe().time else "last-rows"}
        waiting = [] if self.night.late else [Version.at(self._version(night)) for night in self.state.uncarried]
        carry = [version.path for version in waiting if version.manifest.held_out]
        return usual | {"forget_after": FORGET_AFTER, "keep_held_out": True, "carry": carry} | self.job.prepare

    def _lineage(self, version: str) -> str:
        return self.job.lineage(self.job.recipe().min_count or open_version(version).recipe.min_count)

    def _prepare(self) -> bool:
        """Prepare the day, and tell whether it has rows that no earlier day had."""
        last = next(reversed(self.state.counted), None)
        parent = last if last and last.lineage == self._lineage(self._version(last)) else None
        if last and not parent:
            terminal.log.info("The recipe has changed, so counting starts anew. The model keeps what still applies.")
        done = prepare(self.logs, parent=self._version(parent) if parent else None, **self._prepare_flags)
        if parent and done.version == parent.version:
            return False
        if not done.rows["test"]:
            raise DataError("It has no test rows to judge a model on. Check its logs, and `split` under [prepare].")
        rows = sum(each.rows for each in Version.at(done.path).manifest.inputs if not each.carried)
        self._note(lineage=self._lineage(done.path), version=done.version, rows=rows, ids=done.ids)
        return True

    def _signals(self, enriched: Enriched | None) -> list[Signal]:
        """Measure the day's own rows, and note the figures that later days are to be compared with."""
        version, rows = Version.at(self._version(self.night)), self.night.rows or 0
        parent = Version.at(self.job.at(STORE, name)) if (name := version.manifest.parent) else None
        counts = [each["name"] for each in self.job.enrich["spec"].get("counts", ())] if enriched else []
        events = enriched.events if enriched else rows  # None, if only rows that had waited are written
        found = [Signal(ROWS, "rows", events)] if events else []
        for place, unmatched in enriched.unmatched.items() if enriched else ():
            found.append(Signal(f"share of rows that {place} matches", "share", 1 - unmatched, rows))
        found += day_signals.measure(self.logs, rows, version, parent, counts)
        values, labels = {each.name: each.value for each in found if each.varies}, version.manifest.schema.labels
        rates = {label: values[name] for label in labels if (name := rate_name(label)) in values}
        self._note(signals=values, rates=rates, click_rate=rates.get(labels[0]) if labels else None)
        self.state = self.state.with_signals(rate_name(labels[0]) if labels else "")
        return found

    def _days_since_counted(self) -> int:
        counted = {night.day for night in self.state.counted}
        last = max((at for at, day in enumerate(self.earlier) if day.name in counted), default=len(self.earlier))
        if last < len(self.earlier) and (then := self.earlier[last].date) and self.day.date:
            return max((self.day.date - then).days, 1)
        return max(len(self.earlier) - last, 1)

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
        present = version_ids(self.job.at(STORE))
        return [night for night in nights if night.lineage == self.night.lineage and night.version in present]

    def _fit(self, served: str | None) -> Run:
        """Train on the day and the others of its window, from the `served` run if there is one."""
        job, night = self.job, self.night
        window = [night, *self._kept([*self.state.unserved, *job.replayed(self.state)])]
        request = digest([[each.version for each in window], served and served.rpartition("/")[2], job.training()])
        out = job.at(RUNS, f"{night.number:05d}-{re.sub(r'[^0-9A-Za-z-]+', '_', night.day)[:60]}-{request[:6]}")
        versions = [*map(self._version, window)]
        flags: Flags = job.fit_flags() | {"out": out, "resume": files.exists(files.join(out, RECORD))}
        if served:
            try:
                own = {key: value for key, value in flags.items() if key != "vectors"}
                return Run.open(fit(versions, warm_start=served, **own).path)
            except NothingFits:
                terminal.log.warning("No weight of the served model fits the job's, so training starts from nothing.")
        return Run.open(fit(versions, **flags).path)

    def _measure(self, run: Run, first: bool) -> Evaluated:
        place = self.job.fit.get("towers"), self.job.plugin, self.job.fit.get("device", "auto")
        return measure(run, None, "test", None, None, *place, ranked=first)

    def _label_is_rare(self, measured: Evaluated) -> bool:
        """Whether, at the day's rate of its main label, chance could leave the test rows too few of a class."""
        rate = self.night.rates.get(next(iter(measured.tasks)))
        return rate is not None and min(rate, 1 - rate) * measured.rows < SURE_ROWS

    def _compare(self, served: Run, run: Run, datasets: list[str]) -> tuple[Compared, str | None]:
        runs = served.folder.location, run.folder.location
        flags = {key: value for key, value in self.job.fit.items() if key in ("towers", "device")}
        flags |= {"level": 1 - GATE_CHANCE / max(len(self.night.tasks or ()), 1)} | self.job.gate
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
        elif run.retrieves:  # the earlier days hold the users' histories
            datasets = [data.path for data in run.record.data]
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
