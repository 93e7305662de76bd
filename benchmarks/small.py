"""Small jobs, whose time is nearly all fixed cost, beside the last release. All data is generated."""

import json
import shutil
import statistics
import sys
import tempfile

import ctrmill
from benchmarks.harness import SCRATCH, in_release, measure, print_table
from benchmarks.prepare import CTRMILL

FOLDER, RUNS = SCRATCH.absolute() / "small", 5

# Prints the seconds of each of several calls in one process. Each is of another row.
PREDICT = """
import sys, time, ctrmill
run, *logs = sys.argv[1:]
times = []
for log in logs:
    start = time.perf_counter()
    ctrmill.predict(run, log)
    times.append(time.perf_counter() - start)
print(times)
"""


def prepare(launcher: tuple[str, ...], *variables: str) -> float:
    shutil.rmtree(FOLDER / "store", ignore_errors=True)
    return measure([*launcher, *variables, *CTRMILL, "prepare", FOLDER / "log.tsv", "--out", FOLDER / "store"]).seconds


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    ctrmill.synth(rows=10_000, out=FOLDER / "log.tsv")
    rows = [FOLDER / f"row-{at}.tsv" for at in range(21)]
    for path, line in zip(rows, (FOLDER / "log.tsv").read_text().splitlines(keepends=True), strict=False):
        path.write_text(line)
    columns = []
    for launcher in (in_release(), ("env",)):
        prepare(launcher)
        later = statistics.median(prepare(launcher) for _ in range(RUNS))
        with tempfile.TemporaryDirectory() as empty:
            first = prepare(launcher, f"NUMBA_CACHE_DIR={empty}")
        run = FOLDER / f"run-{len(columns)}"
        measure([*launcher, *CTRMILL, "fit", FOLDER / "store", "--out", run, "--model", "deepfm", "--max-steps", 2])
        calls = json.loads(measure([*launcher, sys.executable, "-c", PREDICT, run, *rows]).output)
        milliseconds = (f"{1000 * each:.0f} ms" for each in (calls[1], statistics.median(calls[2:])))
        columns.append([f"{first:.1f} s", f"{later:.2f} s", f"{calls[0]:.1f} s", *milliseconds])
    names = (
        "`ctrmill prepare` of 10,000 rows, when it first compiles its kernels",
        f"the same later, median of {RUNS}",
        "`ctrmill.predict` of a one-row file with DeepFM, with TensorFlow's start",
        "a second call in that process",
        "later calls, median",
    )
    print_table("Small jobs", ("work", "0.2.0", "ctrmill"), zip(names, *columns, strict=True))


if __name__ == "__main__":
    main()
