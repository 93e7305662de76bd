"""Runs the steps that `gpu_programs.py` wrote, on JAX's first device. It imports nothing of ctrmill.

Each step's losses are held to the CPU's. Its time is the device's alone: the batch is there already, and the steps
are queued without a wait between them, as the trainer queues them.
"""

import json
import re
import sys
import time
from pathlib import Path

import numpy as np

REPEATS, TIMED_STEPS = 5, 200


def table_weights(shape: tuple[int, int]) -> np.ndarray:
    """Tables are too large to carry along, so both sides draw the same ones."""
    return (np.random.default_rng(0).random(shape, np.float32) - 0.5) / 10


def in_place(program: str, first: int) -> str:
    """The arguments from `first` on are variables, and follow the loss as results. TensorFlow updates them in place."""

    def aliased(found: re.Match) -> str:
        result = int(found[1]) - first + 1
        return f"{found[0]} {{tf.aliasing_output = {result} : i32}}" if result > 0 else found[0]

    program = program.replace("mhlo.copy", "stablehlo.convert")  # it marks an update, and is not StableHLO
    return re.sub("@main.*", lambda line: re.sub(r"%arg(\d+): tensor<[^>]*>", aliased, line[0]), program, count=1)


def replay(path: Path) -> tuple[object, ...]:
    import jax
    import jax.extend

    saved, backend = np.load(path), jax.extend.backend.get_backend()
    about, program = json.loads(str(saved["about"])), saved["program"].tobytes().decode()
    began = time.perf_counter()
    step = backend.compile_and_load(in_place(program, 1 + about["inputs"]), backend.devices()[:1])
    compiling = time.perf_counter() - began
    state = []
    for at, each in enumerate(about["state"]):
        made = table_weights if each["table"] == "weights" else jax.numpy.zeros
        state.append(jax.numpy.asarray(made(each["shape"]) if each["table"] else saved[f"state {at}"], each["dtype"]))
    batches = [[jax.device_put(saved[f"batch {number} {at}"]) for at in range(about["inputs"])] for number in range(2)]
    scalars = [jax.device_put(saved[f"scalars {number}"]) for number in range(len(about["losses"]))]

    def take(number: int) -> "jax.Array":
        loss, *state[:] = step.execute([scalars[number % len(scalars)], *batches[number % 2], *state])
        return loss

    difference = max(abs(float(take(number)) / loss - 1) for number, loss in enumerate(about["losses"]))
    times = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        last = [take(number) for number in range(TIMED_STEPS)][-1]
        jax.block_until_ready([last, state])
        times.append((time.perf_counter() - began) / TIMED_STEPS)
    seconds = float(np.median(times))
    return (
        about["name"],
        f"{difference:.0e}",
        f"{compiling:.0f}",
        f"{1000 * seconds:.2f}",
        f"{about['rows'] / seconds / 1e6:.1f}",
    )


if __name__ == "__main__":
    import jax

    jax.config.update("jax_enable_x64", True)
    print(f"One {jax.devices()[0].device_kind}, JAX {jax.__version__}; medians of {REPEATS} × {TIMED_STEPS} steps\n")
    header = ("step", "loss, off the CPU's by", "compiling, s", "ms a step", "million rows/s")
    for row in (header, ["---"] * len(header)):
        print("| " + " | ".join(row) + " |")
    for path in sys.argv[1:]:
        print("| " + " | ".join(map(str, replay(Path(path)))) + " |", flush=True)
