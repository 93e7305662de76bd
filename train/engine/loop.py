"""The training loop: steps, and when to log, validate, save and stop.

Hosts decide from numbers that they all share. What only one of them knows, a signal or its own clock, goes into the
step as a vote, so that all act on it after the same step.
"""

import math
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field, replace

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError, Interrupted
from ctrmill.train.data import feed
from ctrmill.train.embeddings.slicing import Sliced
from ctrmill.train.engine.network import Network, Outcome
from ctrmill.train.engine.state import State
from ctrmill.train.engine.watching import STATISTICS
from ctrmill.train.inference import scoring
from ctrmill.train.runs.journal import Entry
from ctrmill.train.settings import DEFAULT_EPOCHS

MIN_VALIDATION_GAP = 20  # steps; a tiny dataset is validated once an epoch


@dataclass
class Tally:
    """Of some steps. Their time leaves out validation and saving."""

    steps: int = 0
    rows: float = 0
    loss: float = 0.0  # the sum of the steps' means
    seconds: float = 0.0
    waiting: float = 0.0  # of those seconds, for input

    def add(self, rows: float, loss: float, seconds: float, waiting: float) -> None:
        self.steps += 1
        self.rows += rows
        self.loss += loss
        self.seconds += seconds
        self.waiting += waiting

    @property
    def mean_loss(self) -> float:
        return self.loss / self.steps

    @property
    def rows_per_second(self) -> float:
        return self.rows / self.seconds if self.seconds else 0.0


@contextmanager
def _signals() -> Iterator[list[int]]:
    """Collects SIGTERM and SIGINT. A second one acts as it would have, for a user who will not wait."""
    caught: list[int] = []
    main = threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT) if main}

    def catch(number: int, _: object) -> None:
        caught.append(number)
        signal.signal(number, before[signal.Signals(number)])

    try:
        for number in before:
            signal.signal(number, catch)
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@dataclass
class Loop:
    network: Network
    train: Sequence[feed.Source]
    valid: Sequence[feed.Source] = ()
    state: State = field(default_factory=State)
    max_steps: int | None = None
    watch: str | None = None
    title: str = "Training"  # of the progress bar
    write: Callable[[Entry], None] = lambda entry: None
    save: Callable[[State], None] | None = None
    after_step: Callable[[Tally], None] = lambda total: None
    total: Tally = field(default_factory=Tally)  # but for the first step, which builds the graph

    @property
    def epochs(self) -> int | None:
        settings = self.network.settings
        open_ended = self.max_steps is not None and settings.decay == "none"
        return settings.epochs or (None if open_ended else DEFAULT_EPOCHS)

    @property
    def stopped(self) -> bool:
        patience = self.network.settings.patience
        out_of_steps = self.max_steps is not None and self.state.step >= self.max_steps
        return out_of_steps or (patience is not None and self.state.stale >= patience)

    def run(self) -> None:
        """Train to the end. `state` is then validated and saved."""
        try:
            with _signals() as caught, terminal.progress(self.title, 1) as advance, closing(self._slices()) as slices:
                self._steps(slices, caught, advance)
                if not self.state.valid:  # a signal must wait for this too, or the last steps would be lost
                    self._validate()
                self._save()
        except FloatingPointError as error:
            raise DataError(
                f"Training diverged at step {self.state.step}: {error} is not finite. Any checkpoint from before is "
                "kept. Lower the rate (--set rate=...), clip (--set clip_norm=1), or rescale large numeric fields."
            ) from None

    def _slices(self) -> Generator[tuple[Sliced, feed.Position], None, None]:
        model = self.network.model
        settings = replace(model.settings, shuffle_buffer=model.window_rows)
        source = feed.Feed(self.train, settings, model.batch_examples, model.examples)
        batches = source.batches(self.state.position, self.epochs)
        return feed.ahead(((self.network.slice(batch), after) for batch, after in batches), 8)

    def _steps(
        self, slices: Iterator[tuple[Sliced, feed.Position]], caught: list[int], advance: terminal.Advance
    ) -> None:
        settings, first = self.network.settings, self.state.step + 1
        rows_each = settings.batch_size / self.network.model.batch_examples
        recent, shown, weight, saved_at = Tally(), 0.0, 0.0, time.monotonic()
        while not self.stopped:
            began = time.perf_counter()
            if (coming := next(slices, None)) is None:
                break
            waited, before = time.perf_counter() - began, self.state
            batch, position = coming
            self.state = replace(before, step=before.step + 1, position=position, valid={})
            logs = self.state.step % settings.log_every == 0 or self.state.step == self.max_steps
            overdue = time.monotonic() - saved_at > 60 * settings.checkpoint_minutes
            watch = self.watch if logs or self.state.step == first else None  # the first step checks the pattern
            outcome = self.network.step(batch, before.pace(settings), (bool(caught), overdue), watch)
            if not math.isfinite(outcome.loss):
                raise FloatingPointError("the loss")

            measured = batch.rows * rows_each, outcome.loss, time.perf_counter() - began, waited
            recent.add(*measured)
            if self.state.step > first:
                self.total.add(*measured)
            self.after_step(self.total)
            advance(self._done - shown, f"loss {recent.mean_loss:.4f}, {recent.rows_per_second:,.0f} rows/s")
            shown, weight = self._done, weight + batch.weight

            due, (stop, save) = self._due(before), outcome.votes
            if logs or (due and settings.validate_every is None):
                self._log(recent, before, outcome)
                recent = Tally()
            if due:
                advance(0, "validating" if self.valid else "")
                self._validate()
                self.state = self.state.judged(settings)
            if due or stop or save:
                advance(0, "saving" if self.save else "")
                self._save()
                saved_at = time.monotonic()
            if stop:
                raise Interrupted(f"Stopped at step {self.state.step}.", (*caught, signal.SIGTERM)[0])
        if self.state.step >= first and not weight:
            terminal.log.warning("Every row had a weight of 0, so nothing was learned. Check the recipe's `weight`.")

    @property
    def _done(self) -> float:
        """The share of the way to the nearer of the two ends."""
        by_epochs = self.state.position.progress / (self.epochs or math.inf)
        return max(by_epochs, self.state.step / (self.max_steps or math.inf))

    def _due(self, before: State) -> bool:
        settings = self.network.settings
        if settings.validate_every:
            return self.state.step % settings.validate_every == 0
        steps = sum(part.rows for part in self.train) // self.network.model.batch_examples
        times = max(1, min(settings.validations_per_epoch, steps // MIN_VALIDATION_GAP))
        return int(self.state.position.progress * times) > int(before.position.progress * times)

    def _entry(self) -> Entry:
        return {"step": self.state.step, "epoch": round(self.state.position.progress, 6)}

    def _log(self, recent: Tally, before: State, outcome: Outcome) -> None:
        settings = self.network.settings
        rate = settings.rate * before.pace(settings)
        entry = {"loss": recent.mean_loss, "rate": rate, "rows_per_second": round(recent.rows_per_second)}
        watched = {
            name: {
                key: value if math.isfinite(value) else None
                for key, value in zip(STATISTICS, values.tolist(), strict=True)
            }
            for name, values in outcome.watched.items()
        }
        self.write(self._entry() | entry | ({"watch": watched} if watched else {}))

    def _validate(self) -> None:
        if self.network.model.tasks and (scores := scoring.score(self.network, self.valid)):
            self.state = replace(self.state, valid={task: found.metrics() for task, found in scores.items()})
            tasks = {task: asdict(metrics) for task, metrics in self.state.valid.items()}
            self.write(self._entry() | {"valid": next(iter(tasks.values())), "tasks": tasks})

    def _save(self) -> None:
        if self.save:
            self.save(self.state)
