"""Trains a run: wires a plan to the towers, the loop, the journal and the checkpoints."""

from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial

from ctrmill.formats import leases, terminal
from ctrmill.formats.errors import DataError
from ctrmill.train import checkpoints, feed, journal, models, profiling, transfer
from ctrmill.train.loop import Loop, Tally
from ctrmill.train.network import Network
from ctrmill.train.plan import Plan, Request, plan
from ctrmill.train.run import Run, claim
from ctrmill.train.state import State
from ctrmill.train.timings import Profile
from ctrmill.train.towers import Towers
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
        transfer.warm_start(network, Run.open(record.warm_start), planned.versions[-1].manifest)
    else:
        network.randomise()
    for field, run in vectors.items():
        seed_field(network, planned.versions[-1], field, run)
    return State()


def _save(run: Run, network: Network, state: State) -> None:
    last, best = run.record.last, run.record.best
    if last and last.state == state:
        return
    if last and last.state.step == state.step:  # the same weights, validated since
        saved = replace(last, state=state)
    else:
        saved = checkpoints.save(network, state, run.checkpoint_folder(state.step))
    merit, to_beat = state.merit(network.settings), best.state.merit(network.settings) if best else None
    best = saved if merit is not None and (to_beat is None or merit > to_beat) else best
    run.record = replace(run.record, last=saved, best=best)
    if network.towers.chief:
        run.commit()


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
        if not sum(part.rows for part in parts):
            raise DataError(f"{planned.versions[-1].path} has no training rows. Prepare it with another --split.")
        network = Network(partial(models.build, settings, run.record.shape), towers, shard=request.shard_tables)
        network.model.study(planned.versions[-1])
        loop = Loop(
            network,
            parts,
            feed.sources(planned.versions, "valid"),
            _start(network, planned, request.vectors),
            request.max_steps,
            request.watch,
        )
        loop.save = partial(_save, run, network)
        towers.meet()  # every host has read the folder before the chief writes to it
        if towers.chief:
            run.create(planned.versions[-1])
            step = run.record.last.state.step if run.record.last else None
            loop.write = stack.enter_context(journal.writing(run.folder, step, settings.tensorboard))
        towers.meet()
        traced = request.profile and towers.chief
        with profiling.profiled(loop, run.folder / "tensorboard") if traced else nullcontext([]) as profiles:
            loop.run()
        towers.meet()
    return Trained(run, network, loop.total, next(iter(profiles), None))
