"""Trains a run: wires a plan to the towers, the loop, the journal and the checkpoints."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError, Interrupted, UsageError
from ctrmill.formats.store import leases
from ctrmill.formats.store.versions import Version
from ctrmill.train import models, report
from ctrmill.train.data import feed
from ctrmill.train.engine import memory, profiling
from ctrmill.train.engine.loop import Loop, Tally
from ctrmill.train.engine.network import Network
from ctrmill.train.engine.state import State
from ctrmill.train.engine.timings import Profile
from ctrmill.train.engine.towers import Towers
from ctrmill.train.runs import checkpoints, journal, warm_start
from ctrmill.train.runs.plan import Plan, Request, plan
from ctrmill.train.runs.run import Run, claim
from ctrmill.train.vectors.seeding import seed_field


@dataclass(frozen=True)
class Trained:
    run: Run
    network: Network  # as at the last step
    total: Tally
    profile: Profile | None


def _start(network: Network, planned: Plan, vectors: dict[str, Run]) -> State:
    """Give the network its first weights."""
    record = planned.run.record
    if record.last:
        checkpoints.Stored(planned.run, record.last).restore(network)
        terminal.log.info("Resuming from step %d.", record.last.state.step)
        return record.last.state
    if record.warm_start:
        warm_start.warm_start(network, Run.open(record.warm_start), planned.versions[-1].manifest)
    else:
        network.randomise()
    for field, run in vectors.items():
        seed_field(network, planned.versions[-1], field, run)
    return State()


def _save(run: Run, network: Network, resumable: bool, state: State) -> None:
    last, scheduled = run.record.last, run.record.scheduled
    if last and last.state == state:
        return
    try:
        if last and last.state.step == state.step:  # the same weights, validated since
            saved = replace(last, state=state)
        else:
            saved = checkpoints.save(network, state, run.checkpoint_folder(state.step))
        # A run that is cut is validated where an unbroken one is not. That model may be the best only until it goes on.
        merit, to_beat = state.merit(network.settings), scheduled.state.merit(network.settings) if scheduled else None
        best = saved if merit is not None and (to_beat is None or merit > to_beat) else scheduled
        run.record = replace(run.record, last=saved, best=best, scheduled=best if merit == state.record else scheduled)
        if network.towers.chief:
            run.commit()
    except OSError as error:
        if not resumable:
            raise
        kept = f"the checkpoint of step {last.state.step}" if last else "the start"
        raise UsageError(f"Step {state.step} was not saved, and --resume will go on from {kept}. {error}") from None


def _warn(network: Network, versions: Sequence[Version]) -> None:
    """Of data on which training works, but not as its user would expect."""
    if not network.model.tasks:
        return
    train = [version.manifest.splits["train"] for version in versions]
    for index, label in enumerate(network.model.shape.schema.labels):
        positives = sum(split.positives[index] for split in train if split.rows)
        if positives in (0, sum(split.rows for split in train)):
            terminal.log.warning(f"'{label}' is {int(positives > 0)} in every training row, so it cannot be learned.")
    labels, tasks = network.model.shape.schema.labels, network.model.tasks
    if len(labels) > len(tasks) and not getattr(network.settings, "label", None):
        terminal.log.info(f"The model predicts '{tasks[0]}' alone. Use --set label=NAME for another, or --model esmm.")
    if not any(version.manifest.splits["valid"].rows for version in versions):
        terminal.log.warning(
            "There are no validation rows, so the last model is kept, and no plateau is noticed. "
            "To have some, prepare with --valid LOGS or with --split 0.9,0.1,0."
        )


def _redraw(folder: Path) -> None:
    """A page from before the run was resumed would show another model's figures."""
    if (folder / report.PAGE).exists():
        report.add(Run.open(folder))


def train(request: Request) -> Trained:
    towers = Towers(request.towers, cluster=True)
    with ExitStack() as stack:
        stack.enter_context(leases.in_use(*(version.path for version in request.versions)))
        stack.enter_context(towers.failures())
        if towers.chief:
            stack.enter_context(claim(request.out))
        planned = plan(request)
        run, settings = planned.run, planned.settings
        parts = feed.sources(planned.versions, "train", settings.part_count)
        if not (rows := sum(part.rows for part in parts)):
            raise DataError(f"{planned.versions[-1].path} has no training rows. Prepare it with another --split.")
        build = partial(models.build, settings, run.record.shape)
        network = Network(build, towers, shard=request.shard_tables, announce=True)
        memory.require_batch(network.model, min(rows, network.model.batch_examples), towers)
        network.model.study(planned.versions[-1])
        _warn(network, planned.versions)
        state = _start(network, planned, request.vectors)
        loop = Loop(network, parts, feed.sources(planned.versions, "valid"), state, request.max_steps, request.watch)
        loop.save = partial(_save, run, network, request.resumable)
        data = [each.id for each in run.record.data]
        origin = state.step, bool(run.record.warm_start), list(request.vectors)
        # This also holds the chief back from the folder until every host has read it.
        towers.agree(settings, data, origin, network.shards, request.max_steps, request.watch)
        if towers.chief:
            if request.overwrite:
                run.clear()
            run.create(planned.versions[-1])
            stack.callback(_redraw, run.folder)
            step = state.step if run.record.last else None
            loop.write = stack.enter_context(journal.writing(run.folder, step, settings.tensorboard))
        towers.meet()
        resumed, profiles = run.record.last, list[Profile]()
        if request.profile and towers.chief:
            profiles = stack.enter_context(profiling.profiled(loop, run.folder / "tensorboard"))
        try:
            loop.run()
        except Interrupted as stop:
            advice = "Add --resume to go on from there." if request.resumable else "Nothing was written."
            raise Interrupted(f"{stop} {advice}", stop.signal) from None
        if resumed and loop.state.step == state.step:
            terminal.log.info("The run had ended. To train on, raise --epochs, --max-steps or `patience`.")
        towers.meet()
    return Trained(run, network, loop.total, next(iter(profiles), None))
