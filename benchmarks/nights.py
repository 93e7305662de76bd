"""`daily` with its defaults over the simulated year of `benchmarks.year`, as two jobs side by side.

One is never stopped, and gets a broken copy of some days before the sound one. The other gets sound days only, and is
killed at random. Both must end with the same export.
"""

import argparse
import hashlib
import json
import logging
import random
import resource
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from statistics import median

import ctrmill
from benchmarks import year
from benchmarks.harness import SCRATCH, print_table
from ctrmill.formats.core.compute import startup
from ctrmill.jobs.nightly.state import JobState, Night

FOLDER = SCRATCH / "nights"
STRETCH = 61  # nights in one process
FIRST_FAULT, FAULT_EVERY = 10, 6


def night(folder: Path, day: year.Day) -> Night:
    day.write(folder)
    with suppress(ctrmill.GateError):
        ctrmill.daily(folder / "job.toml")
    return JobState.read(str(folder / "work")).nights[-1]


def work(folder: Path, stop: int, rows: int, faults: bool) -> None:
    """Go on with a job up to the night `stop`, and add a line for each night to nights.jsonl."""
    logging.disable(logging.WARNING)
    startup.collect_garbage_seldom()  # as the `ctrmill` command does
    log, injected = folder / "nights.jsonl", dict(zip(range(FIRST_FAULT, stop, FAULT_EVERY), cycle(year.FAULTS)))
    for number in range(len(log.read_text().splitlines()), stop):
        day, line = year.day(number, rows), {"number": number + 1}
        if faults and number in injected:
            line |= {"fault": injected[number], "caught": night(folder, year.FAULTS[injected[number]](day)).status}
        began = time.perf_counter()
        done = night(folder, day)
        line |= {"seconds": time.perf_counter() - began, "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}
        line["bytes"] = sum(path.stat().st_size for path in (folder / "work").rglob("*") if path.is_file())
        line |= {key: getattr(done, key) for key in ("status", "reason", "ids", "auc", "served_auc")}
        with log.open("a") as file:
            print(json.dumps(line), file=file)


def job(name: str, nights: int, rows: int, lifetime: float | None) -> int:
    """Run a job to its end, in one process after another. Each is killed within `lifetime` seconds. Gives the kills."""
    (folder := FOLDER / name).mkdir(parents=True)
    for file, text in {"job.toml": year.JOB, "spec.toml": year.SPEC, "recipe.toml": year.RECIPE}.items():
        (folder / file).write_text(text)
    (folder / "nights.jsonl").touch()
    chance, kills = random.Random(0), 0
    while (done := len((folder / "nights.jsonl").read_text().splitlines())) < nights:
        flags = "--work", folder, "--nights", min(done + STRETCH, nights), "--rows", rows
        command = [sys.executable, "-m", "benchmarks.nights", *map(str, flags), *["--faults"] * (not lifetime)]
        try:
            subprocess.run(command, check=True, timeout=lifetime and chance.uniform(0, lifetime))
        except subprocess.TimeoutExpired:  # after SIGKILL
            kills += 1
    return kills


def last_export(name: str) -> tuple[str, str, str]:
    """Its number, its run, and a digest of its weights."""
    folder = max((FOLDER / name / "work/serving").glob("[0-9]*"), key=lambda path: int(path.name))
    weights = b"".join(path.read_bytes() for path in sorted(folder.glob("variables/*.data*")))
    run = json.loads((folder / "assets.extra/ctrmill.json").read_text())["run"]
    return folder.name, run, hashlib.sha256(weights).hexdigest()


def report(rows: int, kills: int) -> None:
    lines = [*map(json.loads, (FOLDER / "unbroken/nights.jsonl").read_text().splitlines())]
    table = []
    for some in (lines[start : start + STRETCH] for start in range(0, len(lines), STRETCH)):
        ids, size, seconds = (median(line[key] or 0 for line in some) for key in ("ids", "bytes", "seconds"))
        gain = median(line["auc"] - line["served_auc"] for line in some if line["served_auc"])
        figures = f"{ids:,.0f}", f"{seconds:.1f}", f"{some[-1]['peak'] / 1e6:.2f}", f"{size / 1e6:.1f}", f"{gain:+.4f}"
        table.append((f"{some[0]['number']} to {some[-1]['number']}", *figures))
    header = "nights", "ids", "seconds", "peak GB", "all files, MB", "AUC over the served model"
    print_table(f"Medians over nights of about {rows:,} events", header, table)
    faults, refused = (
        [line for line in lines if "fault" in line],
        [each for each in lines if each["status"] != "served"],
    )
    missed = [line for line in faults if line["caught"] != "failed"]
    print(*(f"{line['number']}: {line['reason']}" for line in refused), *missed, sep="\n", file=sys.stderr)
    same = "the same" if last_export("unbroken") == last_export("killed") else "ANOTHER"
    print(
        f"\nOf {len(faults)} broken days, {len(faults) - len(missed)} failed. Of {len(lines)} sound ones, "
        f"{len(refused)} ({len(refused) / len(lines):.1%}) failed or were held. "
        f"The job that was killed {kills} times ended with {same} export."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nights", type=int, default=365)
    parser.add_argument("--rows", type=int, default=10_000, help="on a weekday")
    parser.add_argument("--lifetime", type=float, default=240, help="the most seconds between two kills")
    parser.add_argument("--work", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--faults", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.work:
        sys.exit(work(flags.work, flags.nights, flags.rows, flags.faults))
    shutil.rmtree(FOLDER, ignore_errors=True)
    with ThreadPoolExecutor() as pool:
        jobs = (("unbroken", None), ("killed", flags.lifetime))
        ended = [pool.submit(job, name, flags.nights, flags.rows, lifetime) for name, lifetime in jobs]
    report(flags.rows, sum(each.result() for each in ended))
