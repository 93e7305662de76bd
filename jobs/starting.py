"""Loads TensorFlow and the user's plug-ins, for the commands that need a model."""

from ctrmill.jobs.flags import Locations, each
from ctrmill.train.engine import runtime


def start(plugins: Locations = ()) -> None:
    """Load TensorFlow, which takes seconds, and then the user's plug-ins. Check the flags before this."""
    runtime.start()
    from ctrmill.train.models import plugins as loading

    loading.load(each(plugins))
