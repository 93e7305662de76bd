"""A DeepFM step beside the same model on Keras's own Adam, and as its table grows to 100 million ids."""

import argparse

from benchmarks.harness import print_table
from benchmarks.steps import Case

SMALL = {"width": 8, "hidden": [32] * 3, "batch_size": 1024}
LARGE = {"width": 16, "hidden": [400] * 3, "batch_size": 4096}


def against_keras(scale: float) -> None:
    rows = []
    for ids, settings, steps, peer_steps in (
        (117_581, SMALL, 2000, 500),
        (1_600_000, LARGE, 150, 20),
        (20_000_000, LARGE, 150, 4),
    ):
        ours = Case(ids, max(2, int(steps * scale)), settings).run()
        keras = Case(ids, max(2, int(peer_steps * scale)), settings, "keras").run()
        shape = f"{ids:,} × {settings['width']}, 3 × {settings['hidden'][0]}, batch {settings['batch_size']}"
        times = [f"{found['milliseconds']:.1f}" for found in (keras, ours)]
        rows.append((shape, *times, f"{keras['milliseconds'] / ours['milliseconds']:.1f}", f"{ours['waiting']:.1%}"))
    print_table(
        "DeepFM step", ("ids × width, layers, batch", "Keras, ms", "ctrmill, ms", "times as fast", "input wait"), rows
    )


def against_products(scale: float) -> None:
    steps = max(2, int(100 * scale))
    floor = Case(1_600_000, steps, LARGE, "products").run()["milliseconds"]
    rows = [("matrix products alone", f"{floor:.1f}", "1.00")]
    for name, changes in (("step", {}), ("step, bfloat16", {"precision": "bfloat16"})):
        step = Case(1_600_000, steps, LARGE | changes).run()["milliseconds"]
        rows.append((name, f"{step:.1f}", f"{step / floor:.2f}"))
    print_table("1.6M ids × 16, 3 × 400, batch 4096", ("work", "ms", "multiple"), rows)


def growing(scale: float, largest: int) -> None:
    rows = []
    for name, changes, sizes in (
        ("row-wise Adagrad", {"table_optimizer": "rowwise-adagrad"}, (1_600_000, largest)),
        ("Adam, L2 and clipping", {"table_l2": 1e-5, "clip_norm": 1.0}, (10_000, 10_000_000)),
    ):
        found = [Case(ids, max(2, int(100 * scale)), LARGE | changes).run() for ids in sizes]
        for ids, each in zip(sizes, found, strict=True):
            ratio = each["milliseconds"] / found[0]["milliseconds"]
            rows.append(
                (name, f"{ids:,}", f"{each['milliseconds']:.1f}", f"{ratio:.2f}", f"{each['peak_bytes'] / 1e9:.1f}")
            )
    print_table("The 3 × 400 step as the table grows", ("tables", "ids", "ms", "multiple", "peak GB"), rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of steps")
    parser.add_argument("--largest", type=int, default=100_000_000, help="ids in the largest table")
    flags = parser.parse_args()
    against_keras(flags.scale)
    against_products(flags.scale)
    growing(flags.scale, flags.largest)
