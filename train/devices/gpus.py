"""Finds the GPUs that TensorFlow can use, and says why it cannot use those that the machine has."""

import os
import re
import subprocess
import sys
from contextlib import suppress
from importlib import metadata

import tensorflow as tf

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import UsageError, require_choice
from ctrmill.train.settings import Device

_INSTALL = "Run `pip install '.[gpu]'` in ctrmill's folder"


def _driver_says() -> str | None:
    """Run `nvidia-smi -L`, and give its list or its complaint. None where there is no NVIDIA driver."""
    with suppress(OSError, subprocess.TimeoutExpired):
        done = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30, check=False)
        return (done.stdout or done.stderr).strip()
    return None


def _cause(listed: str) -> str:
    """Explain why TensorFlow sees none of the GPUs, and how to mend it."""
    if not re.match(r"GPU \d", listed):
        return f"The NVIDIA driver does not work: {listed.partition('.')[0]:.200}. Mend it until `nvidia-smi -L` does"
    if "CUDA_VISIBLE_DEVICES" in os.environ and not re.match(r"\d|GPU-|MIG-", os.environ["CUDA_VISIBLE_DEVICES"]):
        return "CUDA_VISIBLE_DEVICES hides them all. Run `unset CUDA_VISIBLE_DEVICES`"
    if not tf.test.is_built_with_cuda():
        return f"This TensorFlow is built without CUDA. {_INSTALL}"
    if not any(
        (found.name or "").lower().replace("_", "-").startswith("nvidia-cudnn") for found in metadata.distributions()
    ):
        return f"The CUDA libraries are not installed. {_INSTALL}"
    return (
        "TensorFlow cannot load CUDA, often because the driver is too old. For its own words, run "
        f"`{sys.executable} -c 'import tensorflow as tf; tf.config.list_physical_devices()'`"
    )


def count(device: Device, warn: bool) -> int:
    """Count the GPUs to use, and let each take memory only as needed. Raises `UsageError` if one is required."""
    require_choice("--device", device, Device)
    gpus = tf.config.get_visible_devices("GPU")
    for gpu in gpus:
        with suppress(RuntimeError, ValueError):  # the caller has set TensorFlow up already
            tf.config.experimental.set_memory_growth(gpu, True)
    if device == "cpu" or gpus or not (warn or device == "gpu"):
        return 0 if device == "cpu" else len(gpus)
    listed = _driver_says()
    if device == "gpu":
        cause = _cause(listed) if listed else "This machine has no NVIDIA driver. Use --device cpu"
        raise UsageError(f"--device is gpu, but TensorFlow can use no GPU. {cause}.")
    if listed:
        terminal.log.warning(
            f"This machine seems to have a GPU, but TensorFlow cannot use it, so the CPU does the work. "
            f"{_cause(listed)}. To train on the CPU without this warning, give --device cpu."
        )
    return 0


def name(index: int) -> str:
    details = tf.config.experimental.get_device_details(tf.config.get_visible_devices("GPU")[index])
    return str(details.get("device_name", "GPU"))
