"""OneFlow's Wide & Deep experiments: latency and memory against towers, batch and vocabulary, and convergence.

On a machine with GPUs the towers are GPUs, up to as many as it has. Otherwise they are logical CPU devices, which share
the cores, so more towers show only what they cost. Tables are sharded throughout.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from matplotlib.figure import Figure

import ctrmill
from benchmarks.harness import SCRATCH, print_table
from benchmarks.steps import Case
from ctrmill.train.runs import journal

IDS = 1_600_000


def gpus() -> int:
    count = "import tensorflow as tf; print(len(tf.config.list_physical_devices('GPU')))"
    return int(subprocess.run([sys.executable, "-c", count], capture_output=True, check=True).stdout)


def sweep(title: str, label: str, cases: dict[int, Case], axes) -> None:
    found = {value: case.run() for value, case in cases.items()}
    peaks = [(each["gpu_bytes"] or each["peak_bytes"]) / 1e9 for each in found.values()]
    rows = [
        (f"{value:,}", f"{each['milliseconds']:.1f}", f"{each['table_bytes'] / 1e6:,.0f}", f"{peak:.2f}")
        for (value, each), peak in zip(found.items(), peaks, strict=True)
    ]
    print_table(title, (label, "step, ms", "tables on a tower, MB", "peak GB"), rows)
    latency, memory = axes
    latency.plot(list(found), [each["milliseconds"] for each in found.values()], "o-")
    memory.plot(list(found), peaks, "o-", label="peak")
    memory.plot(list(found), [each["table_bytes"] / 1e9 for each in found.values()], "o-", label="tables on a tower")
    latency.set(title=title, ylabel="step, ms")
    memory.set(xlabel=label, ylabel="GB")
    memory.legend(fontsize=8)
    for plot in axes:
        plot.set_xscale("log")
        plot.set_xticks(list(found), [f"{value / 1e6:g}M" if value > 1e5 else value for value in found], fontsize=8)
        plot.set_ylim(0, 1.15 * plot.get_ylim()[1])
        plot.minorticks_off()


def convergence(model: dict, rows: int, axes) -> None:
    folder = SCRATCH / "convergence"
    shutil.rmtree(folder, ignore_errors=True)
    ctrmill.synth(rows=rows, out=folder / "log.tsv")
    ctrmill.prepare(folder / "log.tsv", out=folder / "data", recipe="criteo-wdl", format="ofrecord", parts=4)
    ctrmill.fit(folder / "data", out=folder / "run", model="wide-deep", set=model, epochs=4, batch_size=1024)
    entries = [entry for entry in journal.read(folder / "run") if "valid" in entry]
    table = [
        (f"{e['epoch']:g}", f"{e['valid']['auc']:.4f}", f"{e['valid']['logloss']:.4f}")
        for e in entries
        if e["epoch"] % 1 == 0
    ]
    print_table(f"Convergence on {rows:,} generated rows", ("epoch", "validation AUC", "log loss"), table)
    for plot, key, name in zip(axes, ("auc", "logloss"), ("validation AUC", "validation log loss"), strict=True):
        plot.plot([entry["epoch"] for entry in entries], [entry["valid"][key] for entry in entries], "o-", markersize=3)
        plot.set(ylabel=name)
    axes[0].set(title="Convergence")
    axes[1].set(xlabel="epoch")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2, help="OneFlow's model has 7")
    parser.add_argument("--units", type=int, default=256, help="OneFlow's model has 1024")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--rows", type=int, default=400_000, help="for convergence")
    parser.add_argument("--plot", type=Path, default=SCRATCH / "scaling.png")
    flags = parser.parse_args()
    model = {"architecture": "wide-deep", "hidden_units": [flags.units] * flags.layers, "dropout": 0.5}

    def case(batch_size: int = 4096, towers: int = 1, ids: int = IDS) -> Case:
        return Case(ids, flags.steps, model | {"batch_size": batch_size}, towers=towers, shard=True)

    available = gpus()
    counts = [count for count in (1, 2, 4, 8) if count <= (available or 8)]
    figure = Figure((16, 5.5), layout="constrained")
    columns = figure.subplots(2, 5).T
    figure.suptitle(
        f"Wide & Deep, {flags.layers} × {flags.units}, on {'GPUs' if available else 'the CPU'}; generated data"
    )
    print(figure.get_suptitle())
    sweep("Global batch 16,384", "towers", {count: case(16_384, count) for count in counts}, columns[0])
    sweep("2,048 rows a tower", "towers", {count: case(2048 * count, count) for count in counts}, columns[1])
    sweep(
        "Batch size, 1 tower", "batch", {size: case(size) for size in (512, 1024, 2048, 4096, 8192, 16_384)}, columns[2]
    )
    sizes = (3_200_000, 12_800_000, 51_200_000)
    sweep(
        f"Vocabulary, batch 4,096, {counts[-1]} towers",
        "ids",
        {ids: case(4096, counts[-1], ids) for ids in sizes},
        columns[3],
    )
    convergence(model, flags.rows, columns[4])
    figure.savefig(flags.plot, dpi=80)


if __name__ == "__main__":
    main()
