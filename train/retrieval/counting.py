"""Makes a run of `covisit`. It has one step, which counts all the training events."""

from dataclasses import asdict, fields, replace

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.core.storage.folders import WorkingCopy
from ctrmill.formats.store import leases
from ctrmill.train.data.events import Events, require_events, stored_events
from ctrmill.train.data.fields import Fields
from ctrmill.train.data.order import Position
from ctrmill.train.engine.state import TrainingState
from ctrmill.train.models.covisit import CovisitSettings, Neighbours, count_neighbours, covisit_settings
from ctrmill.train.retrieval import measuring
from ctrmill.train.retrieval.retriever import CATALOGUE, NEIGHBOURS, CovisitRetriever, write_table
from ctrmill.train.runs.request import TrainRequest, window
from ctrmill.train.runs.run import Checkpoint, Run, RunRecord, claim
from ctrmill.train.settings import COVISIT, Settings

_OF_TRAINING = {each.name for each in fields(Settings)} - {"architecture", "monitor"}


def settings_for(request: TrainRequest) -> CovisitSettings:
    return covisit_settings(request.named_settings() | request.overrides)


def count(request: TrainRequest) -> Run:
    """Count the run that `request` describes. To resume one, or to start from another, is to count anew."""
    versions, folder, settings = window(request.versions), WorkingCopy(request.out), settings_for(request)
    require_events(described := Fields.of(versions[-1].manifest), COVISIT)
    if idle := sorted(request.overrides.keys() & _OF_TRAINING - {"seed", "validations_per_epoch"}):
        terminal.log.warning(f"{COVISIT} is counted and not trained, so these have no effect: {', '.join(idle)}.")
    with leases.in_use(*(version.path for version in versions)), claim(folder):
        request.resumed(folder)
        events = Events.gather(stored_events(versions))
        if not events.catalogue.counts.any():
            raise DataError(f"{versions[-1].path} has no training rows. Prepare it with another --split.")
        table = count_neighbours(events, settings)
        valid = measuring.validate(CovisitRetriever(events.catalogue, Neighbours(table, settings)), events)
        state = TrainingState(step=1, position=Position(1, progress=1.0), valid=valid)
        saved = Checkpoint(state=state, now=(0, 0), arrays=(), tables={})
        own = {key: value for key, value in asdict(settings).items() if key not in _OF_TRAINING}
        run = Run(folder, RunRecord.new(own, described, versions, None))
        run.create(versions[-1], overwrite=True)
        run.protect_data()
        write_table(run, CATALOGUE, events.catalogue.table)
        write_table(run, NEIGHBOURS, table)
        run.record = replace(run.record, last=saved, best=saved)
        run.commit()
    return run
