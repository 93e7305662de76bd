"""Trains a run: wires a plan to the towers, the loop, the journal and the checkpoints."""

import math
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError, Interrupted, UsageError
from ctrmill.formats.core.storage.folders import WorkingCopy
from ctrmill.formats.store import leases
from ctrmill.formats.store.versions import Version
from ctrmill.train import report
from ctrmill.train.data import parts
from ctrmill.train.data.events import Events, stored_events
from ctrmill.train.devices.towers import Towers
from ctrmill.train.engine import memory, profiling
from ctrmill.train.engine.loop import Loop, Throughput
from ctrmill.train.engine.network import Network
from ctrmill.train.engine.state import TrainingState
from ctrmill.train.engine.timings import Profile
from ctrmill.train.inference.scorer import Scorer
from ctrmill.train.models import checks, plugins, probe, registry
from ctrmill.train.models.click import Model
from ctrmill.train.models.next_item import NextItemModel
from ctrmill.train.retrieval import measuring as retrieval
from ctrmill.train.retrieval.neural import NeuralRetriever
from ctrmill.train.retrieval.retriever import CATALOGUE, write_table
from ctrmill.train.runs import checkpoints, journal, warm_start
from ctrmill.train.runs.plan import TrainPlan, plan
from ctrmill.train.runs.request import TrainRequest
from ctrmill.train.runs.run import LOGS, Run, claim
from ctrmill.train.tasks import kinds
from ctrmill.train.tasks.figures import Figures
from ctrmill.train.vectors.seeding import seed_field


class NotSaved(UsageError):
    """A checkpoint could not be written, through no fault of the settings or the data."""


@dataclass(frozen=True)
class Trained:
    run: Run
    network: Network  # as at the last step
    total: Throughput
    profile: Profile | None


def _start(network: Network, planned: TrainPlan, vectors: dict[str, Run]) -> TrainingState:
    """Give the network its first weights, which must be the same on every host."""
    record, newest, sources = planned.run.record, planned.versions[-1], []
    if record.last:
        sources.append(checkpoints.Stored(planned.run, record.last))
        sources[0].restore(network)
        terminal.log.info("Resuming from step %d.", record.last.state.step)
    else:
        if record.warm_start:
            sources.append(warm_start.warm_start(network, Run.open(record.warm_start), newest))
        else:
            network.randomise()
        sources += [seed_field(network, newest, field, run) for field, run in vectors.items()]
    code = zlib.crc32(Path(record.plugin).read_bytes()) if record.plugin and network.towers.hosts.count > 1 else None
    network.towers.hosts.agree(
        plugin=(code, {name: variable.shape for name, variable in network.dense().items()}),
        starting_weights=[stored.checksums for stored in sources],
    )
    network.copy_weights_from_chief()
    return record.last.state if record.last else TrainingState()


def _save(run: Run, network: Network, request: TrainRequest, state: TrainingState) -> None:
    """Write a checkpoint, decide whether it is the best, and commit the run's record."""
    last, scheduled = run.record.last, run.record.scheduled
    if last and last.state == state:
        return
    try:
        if last and last.state.step == state.step:  # the same weights, validated since
            saved = replace(last, state=state)
        else:
            saved = checkpoints.save(network, state, run)
        # A run that is cut is validated where an unbroken one is not. That model may be the best only until it goes on.
        merit, to_beat = state.merit(network.settings), scheduled.state.merit(network.settings) if scheduled else None
        best = saved if merit is not None and (to_beat is None or merit > to_beat) else scheduled
        run.record = replace(run.record, last=saved, best=best, scheduled=best if merit == state.record else scheduled)
        if network.towers.hosts.chief:
            run.commit()
    except OSError as error:
        if not request.resumable:
            raise
        kept = f"the checkpoint of step {last.state.step}" if last else "the start"
        raise NotSaved(f"Step {state.step} was not saved, and --resume will go on from {kept}. {error}") from error
    request.after_save(run)


def _warn(network: Network, versions: Sequence[Version]) -> None:
    """Warn of data on which training works, but not as its user would expect."""
    if not network.model.tasks:
        return
    model, train = network.model, [version.manifest.splits["train"] for version in versions]
    fields, tasks = model.fields, model.tasks
    for index, label in enumerate(fields.labels):
        positives = sum(split.positives[index] for split in train if split.rows)
        if positives in (0, sum(split.labelled(index) for split in train if split.rows)):
            rows = "row that has it" if label in fields.schema.optional else "row"
            terminal.log.warning(
                f"'{label}' is {int(positives > 0)} in every training {rows}, so it cannot be learned."
            )
    if len(tasks) == 1 < len(kinds.predictable(fields)) and not getattr(network.settings, "label", None):
        terminal.log.info(
            f"The model predicts '{tasks[0].name}' alone. Use --set label=NAME for another, or --model mmoe for all."
        )
    if isinstance(model, Model) and fields.vectors and not model.input_layout.reads_vectors:
        terminal.log.warning(f"The model never reads {', '.join(fields.vectors)}. `features.dense` has the vectors.")
    if not any(version.manifest.splits["valid"].rows for version in versions):
        terminal.log.warning(
            "There are no validation rows, so the last model is kept, and no plateau is noticed. "
            "To have some, prepare with --valid LOGS or with --split 0.9,0.1,0."
        )


def _warn_of_results(loop: Loop) -> None:
    model = loop.network.model
    for name, found in loop.state.valid.items():
        if not kinds.monitored(found):
            cause = "every validation row has a weight of 0" if found.rows else "no validation row counts for it"
            kept = " The last model is kept." if name == model.tasks[0].name else ""
            terminal.log.warning(f"'{name}' cannot be validated: {cause}.{kept}")
    if not model.tasks:
        return
    main, weight = model.task_kinds[0], sum(task.weight for task in model.tasks) or math.inf
    if loop.state.valid:
        name, figure, limit = "validation", main.mean_loss(loop.state.main), main.absurd_loss
    else:
        name, figure, limit = "training", (loop.loss or 0) / weight, max(kind.absurd_loss for kind in model.task_kinds)
    if figure > limit:
        terminal.log.warning(
            f"The last {name} loss is {figure:,.3g}, far worse than guessing: the model has diverged or overfitted. "
            "Lower --set learning_rate=... or --epochs, or rescale large numeric fields."
        )


def _redraw(folder: WorkingCopy) -> None:
    """Draw the run's page again if it has one, which after a resume would show an earlier model's figures."""
    if folder.exists(report.PAGE):
        report.add(Run.open(folder.location))


def _loop(request: TrainRequest, planned: TrainPlan, towers: Towers) -> Loop:
    """Build the network and its loop, ready for the first step. It writes nothing."""
    run, settings, versions = planned.run, planned.settings, planned.versions
    towers.hosts.agree(
        settings=settings,
        data=([each.id for each in run.record.data], run.record.fields),
        last_checkpoint=run.record.last and run.record.last.state,
        flags=(request.shard_tables, request.max_steps, request.watch, list(request.vectors)),
    )
    training = parts.of_split(versions, "train", settings.part_count)
    if not (rows := parts.count_rows(training)):
        raise DataError(f"{versions[-1].path} has no training rows. Prepare it with another --split.")
    build = partial(registry.build, settings, run.record.fields)
    network = Network(build, towers, shard=request.shard_tables, announce=True, epoch_rows=rows)
    memory.require_batch(network.model, min(rows, network.model.batch_examples), towers)
    if isinstance(network.model, Model) and settings.architecture not in registry.BUILT_IN:
        with plugins.blamed(run.record.plugin):
            list(probe.behaviour(network.model))  # a checkpoint needs it, so a fault must show before training
        if network.compiled:
            checks.require_compilable(network.model)
    network.model.read_counts(versions[-1])
    _warn(network, versions)
    validate: Callable[[], dict[str, Figures]] = partial(Scorer(network).metrics, parts.of_split(versions, "valid"))
    if isinstance(network.model, NextItemModel):
        events = Events.gather(stored_events(versions))
        training = network.model.learn_from(events)
        validate = lambda: retrieval.validate(NeuralRetriever(events.catalogue, network), events)  # noqa: E731
    state, save = _start(network, planned, request.vectors), partial(_save, run, network, request)
    return Loop(network, training, validate, state, request.max_steps, request.watch, save=save)


def train(request: TrainRequest) -> Trained:
    """Train the run that `request` describes to its end, or go on with it."""
    towers = Towers(request.towers, request.device, cluster=True)
    hosts, folder = towers.hosts, WorkingCopy(request.out)
    with ExitStack() as stack:
        stack.enter_context(leases.in_use(*(version.path for version in request.versions)))
        stack.enter_context(towers.failures())
        if hosts.chief:
            stack.enter_context(claim(folder))
        planned = plan(request, folder, hosts.count)
        run, loop = planned.run, _loop(request, planned, towers)  # by its end, every host has read the folder
        resumed = run.record.last
        if hosts.chief:
            run.create(planned.versions[-1], request.overwrite)
            if isinstance(model := loop.network.model, NextItemModel):
                write_table(run, CATALOGUE, model.events.catalogue.table)
            if request.resumable:
                run.protect_data()
            stack.callback(_redraw, folder)
            stack.callback(folder.publish, *LOGS)
            step = resumed.state.step if resumed else None
            loop.write = written = stack.enter_context(
                journal.writing(folder.fetch(journal.NAME).parent, step, planned.settings.tensorboard)
            )
            loop.before_save = written.flush
        hosts.meet()
        profiles = list[Profile]()
        if request.profile and hosts.chief:
            profiles = stack.enter_context(profiling.profiled(loop, folder.path / "tensorboard"))
        try:
            loop.run()
        except Interrupted as stop:
            hosts.meet()  # the chief may still be committing
            advice = "Add --resume to go on from there." if request.resumable else "Nothing was written."
            raise Interrupted(f"{stop} {advice}", stop.signal) from None
        if resumed and loop.state.step == resumed.state.step:
            terminal.log.info("The run had ended. To train on, raise --epochs, --max-steps or `patience`.")
        _warn_of_results(loop)
        hosts.meet()
    traces = (replace(each, trace=each.trace.replace(str(folder.path), folder.location, 1)) for each in profiles)
    return Trained(run, loop.network, loop.total, next(traces, None))
