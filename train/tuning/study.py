"""A search's folder. Several processes may work in it at once, and any of them may be killed.

study.jsonl   Optuna's journal of the trials
trials/N      a trial's run. A process holds claims/N while it trains there, so a killed one's trial is taken over
best          a copy of the best run, and best.toml its settings
"""

import fcntl
import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import optuna
import tomli_w
from optuna.storages.journal import BaseJournalBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.core.metadata.digests import digest
from ctrmill.formats.core.storage import files, locks
from ctrmill.formats.core.storage.publisher import new_folder
from ctrmill.train.runs.run import RECORD, Run
from ctrmill.train.tuning.space import Space

LAYOUT = 1
JOURNAL, BEST, SETTINGS = "study.jsonl", "best", "best.toml"
RANDOM_TRIALS = 8  # before the sampler starts to follow the results


@contextmanager
def _alone(path: Path) -> Iterator[None]:
    """Wait for the system's lock on a file. It ends with its process, where Optuna's own would outlast a kill."""
    with open(path, "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


class _Journal(BaseJournalBackend):
    """Optuna's file of JSON lines, written anew at each change, as mounts such as /Volumes refuse appends."""

    def __init__(self, folder: Path) -> None:
        self._path, self._lock = folder / JOURNAL, folder / ".journal"

    def _lines(self) -> list[bytes]:
        """Read the whole lines. In an earlier release, a full disk could cut the last one short."""
        return self._path.read_bytes().split(b"\n")[:-1] if self._path.exists() else []

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        with _alone(self._lock):
            return list(map(json.loads, self._lines()[log_number_from:]))

    def append_logs(self, logs: Iterable[dict[str, Any]]) -> None:
        with _alone(self._lock):
            lines = [*self._lines(), *(json.dumps(log, separators=(",", ":")).encode() for log in logs), b""]
            files.write_bytes(str(self._path), b"\n".join(lines))


class Study:
    def __init__(self, folder: Path, space: Space, identity: dict[str, Any], seed: int, prune: bool) -> None:
        """Open or create the search in `folder`. Raises `UsageError` if it holds one of another `identity`."""
        if folder.is_file() or (not (folder / JOURNAL).exists() and any(folder.glob("[!.]*"))):
            raise UsageError(
                f"{folder} holds other files, and is not a search. Choose a new or empty folder for --out."
            )
        files.check_writable(str(folder))
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self._space, self._seed, self._lock = folder, space, seed, folder / ".study"
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        pruner = optuna.pruners.MedianPruner(RANDOM_TRIALS, 4) if prune else optuna.pruners.NopPruner()
        wanted = {"layout": LAYOUT} | {key: digest(value) for key, value in identity.items()}
        with _alone(self._lock):
            try:
                storage = JournalStorage(_Journal(folder))
            except (ValueError, KeyError) as error:
                raise DataError(
                    f"{folder / JOURNAL} is damaged: {error}. Restore it, or choose another --out."
                ) from None
            self._study = optuna.create_study(
                storage=storage, pruner=pruner, study_name="ctrmill", direction="maximize", load_if_exists=True
            )
            if "search" not in self._study.user_attrs:
                self._study.set_user_attr("search", wanted)
        if other := [key for key, value in wanted.items() if self._study.user_attrs["search"].get(key) != value]:
            raise UsageError(f"{folder} holds a search with other {other[0]}. Give the same, or choose another --out.")

    def _numbers(self) -> list[int]:
        """Give our number for each of Optuna's trials. A trial that was taken over is new to Optuna, but not to us."""
        fresh = count()
        attrs = (trial.user_attrs for trial in self._study.get_trials(deepcopy=False))
        return [own["continues"] if "continues" in own else next(fresh) for own in attrs]

    def number_of(self, trial: FrozenTrial | optuna.Trial) -> int:
        return self._numbers()[trial.number]

    @property
    def trials(self) -> list[FrozenTrial]:
        """Each trial's latest attempt, by its number."""
        attempts = self._study.get_trials(deepcopy=False)
        return list(dict(zip(self._numbers(), attempts, strict=False)).values())

    @property
    def best(self) -> FrozenTrial | None:
        """The best by the monitored metric, among those whose AUC (or other headline) is at least the first's."""
        finished = [trial for trial in self.trials if trial.state == TrialState.COMPLETE]
        if finished and (first := finished[0].user_attrs.get("headline")) is not None:
            finished = [trial for trial in finished if trial.user_attrs.get("headline", first) >= first]
        return max(finished, key=lambda trial: trial.values[0], default=None)

    def run_folder(self, trial: FrozenTrial | optuna.Trial) -> Path:
        return self.folder / "trials" / str(self.number_of(trial))

    def _claim(self, trial: FrozenTrial | optuna.Trial) -> Any:
        return locks.lock(str(self.folder / "claims" / str(self.number_of(trial))), "The trial is taken.")

    def _requeue_abandoned(self) -> None:
        for trial in (each for each in self.trials if each.state == TrialState.RUNNING):
            with suppress(UsageError), self._claim(trial):
                self._study.enqueue_trial(trial.params, {"continues": self.number_of(trial)})
                self._study.tell(trial.number, state=TrialState.FAIL)

    @contextmanager
    def next_trial(self, budget: int | None) -> Iterator[optuna.Trial | None]:
        """Claim an abandoned trial, or a new one; None once there are `budget`. The first changes no setting."""
        with ExitStack() as stack:
            with _alone(self._lock):
                self._requeue_abandoned()
                trials, trial = self.trials, None
                if any(each.state == TrialState.WAITING for each in trials) or len(trials) < (budget or 2**62):
                    seed = (self._seed * 1_000_003 + len(trials)) % 2**32
                    self._study.sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS, seed=seed)
                    plain = not trials or trials[0].state == TrialState.WAITING
                    trial = self._study.ask({} if plain else self._space.distributions)
                    stack.enter_context(self._claim(trial))
            yield trial

    def finish(self, trial: optuna.Trial, state: TrialState, merit: float | None = None) -> None:
        """Record how a trial ended, and delete its run unless it is complete."""
        self._study.tell(trial, merit, state)
        if state != TrialState.COMPLETE:
            shutil.rmtree(self.run_folder(trial), ignore_errors=True)

    def publish_best(self) -> None:
        with _alone(self._lock):
            if not (trial := self.best):
                return
            source, best = self.run_folder(trial), self.folder / BEST
            if not (source / RECORD).exists() and (best / RECORD).exists():  # the user has cleared the trials' runs
                return
            record = Run.open(source).record
            settings = {key: value for key, value in record.settings.items() if value is not None}
            files.write_bytes(str(self.folder / SETTINGS), tomli_w.dumps(settings).encode())
            if not ((best / RECORD).exists() and Run.open(best).record == record):
                for leftover in files.hidden_siblings(str(best)):  # of a process that was killed here
                    files.remove_folder(leftover)
                with new_folder(best, existing="replace") as staged:
                    shutil.copytree(source, staged, copy_function=shutil.copyfile, dirs_exist_ok=True)
