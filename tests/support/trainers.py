"""`ctrmill fit` in processes of its own, alone or as the hosts of a cluster on loopback."""

import json
import multiprocessing
import os
import signal
import socket
import tempfile
from pathlib import Path

import tensorflow as tf

from ctrmill.formats.core.storage import files
from ctrmill.jobs.cli import main
from ctrmill.train.devices import collectives
from ctrmill.train.engine.network import Network

SETTINGS = {
    "batch_size": 64,
    "shuffle_buffer": 150,
    "hidden_units": [8],
    "table_l2": 1e-3,
    "learning_rate": 0.02,
    "warmup_steps": 9,
}
SETTINGS |= {"validate_every": 3, "log_every": 1, "plateau_factor": 0.5, "tensorboard": False}
RANDOM = SETTINGS | {"dropout": 0.3, "batch_norm": True}

# Each process is forked from one that has imported TensorFlow, which takes seconds, and has not yet used it.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["ctrmill.jobs.cli", "ctrmill.train.training", "pytest"])


def _take_devices_for_gpus(hints):
    """An all-to-all with one of these hints then stays in its process, as NCCL's does."""
    real, collectives._is_gpu = tf.raw_ops.CollectiveAllToAllV2, lambda _: True

    def all_to_all(**given):
        return tf.identity(given["input"]) if given["communication_hint"] in hints.split() else real(**given)

    tf.raw_ops.CollectiveAllToAllV2 = all_to_all


def _fit(arguments, environment, errors, sent, when, nccl):
    """Run `ctrmill fit`, and send it a signal when it is about to write a certain path, or after a certain step."""

    def armed(function, name):
        def call(first, *rest, **more):
            if name(first).endswith(when):
                os.kill(os.getpid(), sent)
            return function(first, *rest, **more)

        return call

    os.environ.clear()
    os.environ.update(environment)
    os.dup2(os.open(errors, os.O_WRONLY), 2)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    if nccl:
        _take_devices_for_gpus(nccl)
    files.atomic_output = armed(files.atomic_output, str)
    Network.step = armed(Network.step, lambda network: f"after {network.now[0]:.0f}")
    main(arguments)


class Trainer:
    """`ctrmill fit` in another process, which starts at once."""

    def __init__(self, data, out, settings, *flags, sent=signal.SIGKILL, when="never", env=None, nccl=""):
        assignments = [word for key, value in settings.items() for word in ("--set", f"{key}={json.dumps(value)}")]
        arguments = [str(word) for word in ("fit", data.path, "--out", out, *assignments, *flags)]
        self._errors = tempfile.NamedTemporaryFile()  # noqa: SIM115
        given = arguments, os.environ | (env or {}), self._errors.name, sent, when, nccl
        self.process = FORKS.Process(target=_fit, args=given)
        self.process.start()

    @property
    def errors(self):
        return Path(self._errors.name).read_text()

    def finish(self):
        """Wait for it, and give its exit code and errors."""
        self.process.join(240)
        code = self.process.exitcode
        self.process.kill()
        with self._errors:
            return code, self.errors


def configs():
    """TF_CONFIG for each of two hosts."""
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as two:
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in (one, two)]}
    return [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}) for index in range(2)]
