"""A DeepFM step: beside PyTorch on FBGEMM, beside its own matrix products, and as its tables grow; and the feed alone.

On a machine with a GPU, `python -m benchmarks.trainer products` times the step there.
"""

import argparse
from dataclasses import replace

from benchmarks.harness import print_table
from benchmarks.steps import Case, in_turns


def case(ids: int, dim: int, units: int, batch_size: int, steps: int) -> Case:
    model = {"embedding_dim": dim, "hidden_units": [units] * 3, "batch_size": batch_size}
    return Case(ids, steps, model | {"table_optimizer": "rowwise-adagrad"})


SMALL, LARGE, WIDE = (
    case(117_581, 8, 32, 1024, 1000),
    case(1_600_000, 16, 400, 4096, 40),
    case(20_000_000, 64, 128, 8192, 20),
)
SHAPE = "ids × dim, layers, batch"


def changed(base: Case, **settings: object) -> Case:
    return replace(base, settings=base.settings | settings)


def shape(of: Case) -> str:
    settings = of.settings
    return f"{of.ids:,} × {settings['embedding_dim']}, 3 × {settings['hidden_units'][0]}, {settings['batch_size']:,}"


def fbgemm(flags: argparse.Namespace) -> None:
    rows = []
    for each in (SMALL, LARGE, WIDE):
        peer, ours = in_turns([replace(each, engine="fbgemm"), each], flags.runs)
        times = peer["milliseconds"], ours["milliseconds"]
        rows.append(
            (shape(each), *(f"{time:.1f}" for time in times), f"{times[0] / times[1]:.2f}", f"{ours['waiting']:.1%}")
        )
    header = SHAPE, "FBGEMM, ms", "ctrmill, ms", "times as fast", "input wait"
    print_table(f"DeepFM step, medians of {flags.runs} runs", header, rows)


def release(flags: argparse.Namespace) -> None:
    rows = []
    for each in (SMALL, LARGE):
        old, new = (run["milliseconds"] for run in in_turns([replace(each, released=True), each], flags.runs))
        rows.append((shape(each), f"{old:.1f}", f"{new:.1f}"))
    print_table(
        f"The step beside the last release's, medians of {flags.runs} runs", (SHAPE, "0.2.0, ms", "ctrmill, ms"), rows
    )


def products(flags: argparse.Namespace) -> None:
    rows = []
    for each in (SMALL, LARGE):
        ways = [changed(each, compile=False), changed(each, compile=True), changed(each, precision="bfloat16")]
        found = in_turns([replace(each, engine="products"), *ways], flags.runs)
        rows.append((shape(each), *(f"{run['milliseconds']:.2f}" for run in found)))
    header = SHAPE, "matrix products alone", "step, not compiled", "compiled", "precision = bfloat16"
    print_table(
        f"Milliseconds on {found[-1]['devices']}, {f'medians of {flags.runs} runs' if flags.runs > 1 else 'one run'}",
        header,
        rows,
    )


def tables(flags: argparse.Namespace) -> None:
    rows = []
    for name, base, sizes in (
        (
            "bfloat16, row-wise Adagrad",
            changed(LARGE, table_dtype="bfloat16", table_device="cpu"),
            (1_600_000, flags.ids),
        ),
        ("Adam, L2, clipping", changed(LARGE, table_optimizer="adam", table_l2=1e-5, clip_norm=1.0), (10_000, 10**7)),
    ):
        found = in_turns([replace(base, ids=ids, steps=100) for ids in sizes], flags.runs)
        for ids, each in zip(sizes, found, strict=True):
            time, ratio = each["milliseconds"], each["milliseconds"] / found[0]["milliseconds"]
            rows.append((name, f"{ids:,}", f"{time:.1f}", f"{ratio:.2f}", f"{each['peak_bytes'] / 1e9:.1f}"))
    header = "tables", "ids", "ms", "multiple", "peak GB"
    print_table(f"The 3 × 400 step as its tables grow, medians of {flags.runs} runs", header, rows)


def feed(flags: argparse.Namespace) -> None:
    rows = []
    for each in (SMALL, LARGE, changed(LARGE, batch_size=16_384)):
        case = replace(each, engine="feed", steps=6_000_000 // (size := each.settings["batch_size"]))
        old, new = (
            1000 * size / run["milliseconds"] for run in in_turns([replace(case, released=True), case], flags.runs)
        )
        rows.append((f"{each.ids:,}", f"{size:,}", f"{old:,.0f}", f"{new:,.0f}", f"{new / old:.2f}"))
    header = "ids", "batch", "0.2.0, rows/s", "ctrmill, rows/s", "times as fast"
    print_table(f"The feed alone, medians of {flags.runs} runs", header, rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (fbgemm, release, products, tables, feed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--ids", type=int, default=400_000_000, help="in the largest table, which takes 42 bytes each")
    given = parser.parse_args()
    parts[given.part](given)
