"""`ctrmill fit` in processes of its own, alone or as the hosts of a cluster on loopback."""

import json
import os
import signal
import socket
import subprocess

from tests.support.processes import python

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

# `ctrmill fit`, which sends itself a signal when it is about to write a certain path, or after a certain step.
PROGRAM = """
import os, sys
from ctrmill.train.engine import runtime
runtime.start()
from ctrmill.formats.core.storage import files
from ctrmill.jobs.cli import main
from ctrmill.train.engine.network import Network

number, when, *arguments = sys.argv[1:]

# Takes every device for a GPU. An all-to-all with a hint in NCCL_HINTS then stays in its process, as NCCL's does.
if hints := os.environ.get("NCCL_HINTS"):
    import tensorflow as tf
    from ctrmill.train.devices import collectives
    real, collectives._is_gpu = tf.raw_ops.CollectiveAllToAllV2, lambda _: True

    def all_to_all(**given):
        return tf.identity(given["input"]) if given["communication_hint"] in hints.split() else real(**given)

    tf.raw_ops.CollectiveAllToAllV2 = all_to_all

def armed(function, name):
    def call(first, *rest, **more):
        if name(first).endswith(when):
            os.kill(os.getpid(), int(number))
        return function(first, *rest, **more)
    return call

files.atomic_output = armed(files.atomic_output, str)
Network.step = armed(Network.step, lambda network: f"after {network.now[0]:.0f}")
main(arguments)
"""


def start(data, out, settings, *flags, sent=signal.SIGKILL, when="never", env=None):
    assignments = [word for key, value in settings.items() for word in ("--set", f"{key}={json.dumps(value)}")]
    command = python(PROGRAM, int(sent), when, "fit", data.path, "--out", out, *assignments, *flags)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, env=os.environ | (env or {}), **pipes)


def finish(process):
    try:
        _, errors = process.communicate(timeout=240)
    finally:
        process.kill()
    return process.returncode, errors


def configs():
    """TF_CONFIG for each of two hosts."""
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as two:
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in (one, two)]}
    return [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}) for index in range(2)]
