"""Runs a study's trials, one after another. Only the validation split is ever scored."""

import gc
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import optuna
from optuna.trial import TrialState

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError, Interrupted, UsageError
from ctrmill.formats.core.metadata import documents
from ctrmill.train.retrieval import counting
from ctrmill.train.runs.checkpoints import settings_of
from ctrmill.train.runs.plan import choose_settings
from ctrmill.train.runs.request import TrainRequest
from ctrmill.train.runs.run import RECORD, Run
from ctrmill.train.settings import COVISIT, DEFAULT_EPOCHS
from ctrmill.train.tasks.kinds import monitored
from ctrmill.train.training import NotSaved, train
from ctrmill.train.tuning.space import SearchSource, Space, load
from ctrmill.train.tuning.study import Study

MAX_FAILURES = 10  # with no trial complete, the fault is not in the settings that are searched


class _OutOfTime(Exception):
    pass


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide all messages but errors, since each trial would repeat the first one's."""
    level = terminal.log.level
    terminal.log.setLevel(level if terminal.verbose() else logging.ERROR)
    try:
        yield
    finally:
        terminal.log.setLevel(level)


@dataclass(frozen=True)
class Search:
    study: Study
    space: Space
    request: TrainRequest  # of the first trial
    deadline: float  # on the monotonic clock

    @staticmethod
    def open(request: TrainRequest, search: SearchSource | None, minutes: float | None, prune: bool) -> "Search":
        base = choose_settings(request, None)
        if base.architecture == "word2vec":
            raise UsageError("`tune` is for click models: word2vec has no validation metric to choose by.")
        if not any(v.manifest.splits["valid"].rows for v in request.versions):
            raise UsageError("`tune` chooses by the validation rows. Prepare some, with --split or --valid.")
        own = load(search, base, request.overrides)
        identity = {
            "data": sorted(version.manifest.id for version in request.versions),
            "settings": documents.content_of(base),
            "ranges": asdict(own),
        }
        study = Study(Path(request.out), own, identity, base.seed, prune)
        return Search(study, own, request, time.monotonic() + 60 * (minutes or float("inf")))

    def _out_of_time(self) -> bool:
        return time.monotonic() > self.deadline and self.study.best is not None

    def _judge(self, trial: optuna.Trial, run: Run) -> None:
        """After a checkpoint, stop a trial that is behind or out of time. Trials are compared at each tenth."""
        settings, last = settings_of(run), run.record.last
        merit = run.best.state.merit(settings)
        tenths = int(10 * last.state.position.progress / (settings.epochs or DEFAULT_EPOCHS)) if last else 0
        if tenths >= 10:
            return
        if merit is not None and tenths > trial.user_attrs.get("tenths", 0):
            trial.set_user_attr("tenths", tenths)
            trial.report(merit, tenths)
            if trial.should_prune():
                raise optuna.TrialPruned
        if self._out_of_time():
            raise _OutOfTime

    def _run(self, trial: optuna.Trial) -> str:
        """Trains and records a trial, and says how it went."""
        request = replace(
            self.request,
            out=self.study.run_folder(trial),
            overrides=self.request.overrides | self.space.settings(trial.params),
            resume=(self.study.run_folder(trial) / RECORD).exists(),
            after_save=lambda run: self._judge(trial, run),
        )
        try:
            with _quiet() if trial.params else nullcontext():
                run = counting.count(request) if request.architecture == COVISIT else train(request).run
            if (merit := run.best.state.merit(settings_of(run))) is None:
                raise DataError("Its validation metric is undefined. Check the validation rows.")
        except optuna.TrialPruned:
            self.study.finish(trial, TrialState.PRUNED)
            return "was pruned"
        except NotSaved as error:
            raise UsageError(f"The search has stopped. {error.__cause__} The same command then goes on.") from None
        except (Interrupted, OSError, _OutOfTime):  # the trial is not at fault, and goes on in the next process
            raise
        except Exception as error:
            reason = " ".join(str(error).split())[:500] or type(error).__name__
            trial.set_user_attr("error", reason)
            self.study.finish(trial, TrialState.FAIL)
            return f"failed: {reason}"
        if headline := monitored(run.best.state.main):
            trial.set_user_attr("headline", headline.sign * run.best.state.main[headline.key])
        self.study.finish(trial, TrialState.COMPLETE, merit)
        metric = monitored(run.best.state.main, settings_of(run).monitor)
        return f"reached {metric and metric.title} {abs(merit):.4f}"

    def run(self, budget: int | None) -> None:
        """Run trials until the study has `budget`, or the time is up. One that the time cuts short can be resumed."""
        study = self.study
        while not self._out_of_time() and (study.best or len(study.trials) < MAX_FAILURES or self._unfinished()):
            with study.next_trial(budget) as trial:
                if trial is None:
                    break
                try:
                    terminal.log.info(f"Trial {study.number_of(trial)} {self._run(trial)}")
                except _OutOfTime:
                    break
                except Interrupted as stop:
                    raise Interrupted("The search was stopped. Run the same command to go on.", stop.signal) from None
            study.publish_best()
            gc.collect()  # a network's graphs are freed only with their cycles
        study.publish_best()

    def _unfinished(self) -> bool:
        return not all(trial.state.is_finished() for trial in self.study.trials)
