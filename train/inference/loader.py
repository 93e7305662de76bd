"""The one loader: from a run to its model on some towers, ready to score."""

from functools import partial

from ctrmill.formats.core.errors import UsageError
from ctrmill.train.data.fields import Fields
from ctrmill.train.devices.towers import Towers
from ctrmill.train.engine.network import Network
from ctrmill.train.models import registry
from ctrmill.train.models.click import Model
from ctrmill.train.runs.checkpoints import Stored, settings_of
from ctrmill.train.runs.run import Run


def require_click_model(run: Run) -> None:
    architecture = settings_of(run).architecture
    if not issubclass(registry.ARCHITECTURES[architecture], Model):
        raise UsageError(f"{run.folder} is a run of {architecture}, which scores no logs. Name a click model's run.")


def load(run: Run, towers: Towers, fields: Fields | None = None) -> Network:
    """The run's best model, frozen. Its tables are sharded if they were in training."""
    stored = Stored(run, run.best)
    build = partial(registry.build, stored.settings, fields or stored.fields)
    network = Network(build, towers, shard=run.best.sharded, frozen=True)
    stored.restore(network)
    return network
