"""The training loop: steps, and when to log, validate, save and stop.

Nothing is read back from the towers between logs. Hosts decide from numbers that they all share. What only one of them
knows, a signal or its own clock, travels with a batch as a vote, so that all act on it after the same step.
"""

import math
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace

import tensorflow as tf

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError, Interrupted
from ctrmill.train.data.order import DEFAULT_STREAMS, Order, Share
from ctrmill.train.data.parts import PartReader, count_rows
from ctrmill.train.engine.batches import Staged, Votes
from ctrmill.train.engine.network import Network, StepResult
from ctrmill.train.engine.state import Entry, TrainingState
from ctrmill.train.settings import DEFAULT_EPOCHS
from ctrmill.train.tasks.figures import Figures

MIN_VALIDATION_GAP = 20  # steps; a tiny dataset is validated once an epoch
MAX_UNREAD = 1000  # steps' losses, however seldom they are logged


@dataclass
class Throughput:
    """Counts the rows and the time of some steps, without validation and saving."""

    steps: int = 0
    rows: float = 0
    seconds: float = 0.0
    waiting: float = 0.0  # of those seconds, for input

    def add(self, rows: float, seconds: float, waiting: float) -> None:
        self.steps += 1
        self.rows += rows
        self.seconds += seconds
        self.waiting += waiting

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
    """Trains a network on the parts in `train`. Set the callbacks that are wanted, and then call `run`."""

    network: Network
    train: Sequence[PartReader]
    validate: Callable[[], dict[str, Figures]] = dict  # by task, the main one first
    state: TrainingState = field(default_factory=TrainingState)
    max_steps: int | None = None
    watch: str | None = None
    title: str = "Training"  # of the progress bar
    write: Callable[[Entry], None] = lambda entry: None
    before_save: Callable[[], None] = lambda: None
    save: Callable[[TrainingState], None] | None = None
    after_step: Callable[[Throughput], None] = lambda total: None
    total: Throughput = field(default_factory=Throughput)  # but for the first step, which builds the graph
    loss: float | None = None  # the mean over the latest steps

    def __post_init__(self) -> None:
        self._unread: list[tf.Tensor] = []  # the latest steps' losses, still on their device
        self._unlogged: list[float] = []
        self._caught: list[int] = []
        self._saved_at = time.monotonic()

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
            with _signals() as self._caught, terminal.progress(self.title, 1) as advance:
                with closing(self.batches()) as batches:
                    self._steps(batches, advance)
                self._read_losses()
                if not self.state.valid:  # a signal must wait for this too, or the last steps would be lost
                    self._validate()
                self._save()
        except FloatingPointError as error:
            raise DataError(
                f"Training diverged at step {self.state.step}: {error} is not finite. Any checkpoint from before is "
                "kept. Lower --set learning_rate=..., clip with --set clip_norm=1, or rescale large numeric fields."
            ) from None

    def _shares(self) -> Iterator[Share]:
        model, settings, hosts = self.network.model, self.network.settings, self.network.towers.hosts
        order = Order(
            parts=self.train,
            schema=model.fields.schema,
            batch_size=model.batch_examples,
            streams=1 if model.make_examples else settings.streams or DEFAULT_STREAMS,
            shuffle_buffer=model.window_rows,
            seed=settings.seed if settings.shuffle else None,
            expand=model.make_examples,
            by_group=model.is_listwise,
            host=hosts.index,
            hosts=hosts.count,
        )
        if order.largest_share > 1.3 / hosts.count and not (model.make_examples or model.is_listwise):
            terminal.log.warning(
                f"One of the {hosts.count} hosts reads {order.largest_share:.0%} of the rows, from {len(self.train)} "
                f"parts in {order.streams} streams. It is faster if both are multiples of the hosts."
            )
        for share in order.shares(self.state.position, self.epochs):
            model.check_rows(share.batch)
            yield model.with_noise(share)

    def batches(self) -> Generator[Staged, None, None]:
        """Start staging the batches that follow `state`."""
        stager, towers = self.network.training, self.network.towers
        placement = {"on towers": towers.count, "on hosts": towers.hosts.count, "in shards": int(self.network.shard)}
        stager.sizes = self.state.sizes if placement.items() <= self.state.sizes.items() else placement
        return stager.ahead(self._shares(), self._votes if towers.hosts.count > 1 else tuple)

    def _votes(self) -> Votes:
        """Give this host's two votes: whether to stop, and whether to save."""
        waited = time.monotonic() - self._saved_at
        if overdue := self.network.towers.hosts.chief and waited > 60 * self.network.settings.checkpoint_minutes:
            self._saved_at = time.monotonic()
        return bool(self._caught), overdue

    def _steps(self, batches: Iterator[Staged], advance: terminal.Advance) -> None:
        settings, first = self.network.settings, self.state.step + 1
        rows_each = settings.batch_size / self.network.model.batch_examples
        recent, shown, weight, status = Throughput(), 0.0, 0.0, ""
        while not self.stopped:
            began = time.perf_counter()
            if (batch := next(batches, None)) is None:
                break
            waited, before = time.perf_counter() - began, self.state
            self.state = replace(before, step=before.step + 1, position=batch.share.after, valid={}, sizes=batch.sizes)
            due, (stop, save) = self._due(before), batch.votes or self._votes()
            logs = self.state.step % settings.log_every == 0 or self.state.step == self.max_steps
            watch = self.watch if logs or self.state.step == first else None  # the first step checks the pattern
            outcome = self.network.step(batch, before.pace(settings), watch)
            self._unread.append(outcome.loss)
            if logs or due or stop or save or self.state.step == first or len(self._unread) == MAX_UNREAD:
                self._read_losses()

            measured = batch.share.rows * rows_each, time.perf_counter() - began, waited
            recent.add(*measured)
            if self.state.step > first:
                self.total.add(*measured)
            self.after_step(self.total)
            if not self._unread:
                status = f"loss {self.loss:.4f}, {recent.rows_per_second:,.0f} rows/s"
            advance(self._done - shown, status)
            shown, weight = self._done, weight + batch.weight
            self.network.towers.hosts.note_progress()

            if logs or (due and settings.validate_every is None):
                self._log(recent, before, outcome)
                recent = Throughput()
            self._pause(due, stop, save, advance)
        if self.state.step >= first and not weight:
            terminal.log.warning("Every row had a weight of 0, so nothing was learned. Check the recipe's `weight`.")

    def _pause(self, validate: bool, stop: bool, save: bool, advance: terminal.Advance) -> None:
        if validate:
            advance(0, "validating")
            self._validate()
            self.state = self.state.judged(self.network.settings)
        if validate or stop or save:
            advance(0, "saving" if self.save else "")
            self._save()
            self._saved_at = time.monotonic()
        if stop:
            raise Interrupted(f"Stopped at step {self.state.step}.", (*self._caught, signal.SIGTERM)[0])

    def _read_losses(self) -> None:
        """Wait for the steps so far. It comes before every save, so a run that has diverged is never saved."""
        losses, self._unread = [float(loss.numpy()) for loss in self._unread], []
        for step, loss in enumerate(losses, self.state.step - len(losses) + 1):
            if not math.isfinite(loss):
                self.state = replace(self.state, step=step)
                raise FloatingPointError("the loss")
        self._unlogged += losses
        self.loss = sum(self._unlogged) / len(self._unlogged) if self._unlogged else self.loss

    @property
    def _done(self) -> float:
        """The fraction of training that is done, by epochs or by steps, whichever is further."""
        by_epochs = self.state.position.progress / (self.epochs or math.inf)
        return max(by_epochs, self.state.step / (self.max_steps or math.inf))

    def _due(self, before: TrainingState) -> bool:
        settings = self.network.settings
        if settings.validate_every:
            return self.state.step % settings.validate_every == 0
        steps = count_rows(self.train) // self.network.model.batch_examples
        times = max(1, min(settings.validations_per_epoch, steps // MIN_VALIDATION_GAP))
        return int(self.state.position.progress * times) > int(before.position.progress * times)

    def _entry(self) -> Entry:
        return {"step": self.state.step, "epoch": round(self.state.position.progress, 6)}

    def _log(self, recent: Throughput, before: TrainingState, outcome: StepResult) -> None:
        settings, self._unlogged = self.network.settings, []
        rate = settings.learning_rate * before.pace(settings)
        entry = {"loss": self.loss, "learning_rate": rate, "rows_per_second": round(recent.rows_per_second)}
        watched = {
            name: {key: float(value) if math.isfinite(value) else None for key, value in statistics.items()}
            for name, statistics in outcome.watched.items()
        }
        self.write(self._entry() | entry | ({"watch": watched} if watched else {}))

    def _validate(self) -> None:
        if found := self.validate():
            self.state = replace(self.state, valid=found)
            self.write(self._entry() | {"valid": self.state.main, "tasks": found})

    def _save(self) -> None:
        if self.save:
            self.before_save()
            self.save(self.state)
