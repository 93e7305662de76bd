"""What a model of your own is made from. Importing this loads TensorFlow. docs/python.md is the guide.

@register("mine")
class Mine(Model):
    def __init__(self, settings: ModelSettings, fields: Fields) -> None:
        super().__init__(settings, fields)
        self.add_table()
        self.head = keras.layers.Dense(1)

    def call(self, features: Features) -> tf.Tensor:
        return self.head(features.concatenated())
"""

from ctrmill.train.engine import runtime

runtime.start()

from ctrmill.train.data.fields import Fields  # noqa: E402
from ctrmill.train.devices.towers import reserve_cpu_devices  # noqa: E402
from ctrmill.train.layers.features import Features  # noqa: E402
from ctrmill.train.layers.transformer import Transformer  # noqa: E402
from ctrmill.train.models.click import Model  # noqa: E402
from ctrmill.train.models.registry import register  # noqa: E402
from ctrmill.train.models.settings import ModelSettings  # noqa: E402
from ctrmill.train.tasks.task import Task  # noqa: E402

reserve_cpu_devices()  # before the user's own code can start TensorFlow with only one

__all__ = ["Features", "Fields", "Model", "ModelSettings", "Task", "Transformer", "register"]
