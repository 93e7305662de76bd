"""What every benchmark shares: a scratch folder, timing of whole programs, and Markdown tables."""

import os
import platform
import subprocess
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

SCRATCH = Path("out/bench")
RELEASE = "165c34d"  # 0.2.0


@dataclass(frozen=True)
class Usage:
    seconds: float
    peak_bytes: int  # resident, summed over the program and all that it started
    output: str


def measure(command: Sequence[object]) -> Usage:
    """Run a program to its end, start-up included. Its memory is sampled five times a second."""
    SCRATCH.mkdir(parents=True, exist_ok=True)
    with open(SCRATCH / f"stdout-{os.getpid()}", "w+") as output:
        os.unlink(output.name)
        start, peak = time.perf_counter(), 0
        program = psutil.Popen([str(word) for word in command], stdout=output)
        while program.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(each.memory_info().rss for each in (program, *program.children(recursive=True))))
            with suppress(psutil.TimeoutExpired):
                program.wait(0.2)
        seconds = time.perf_counter() - start
        if program.returncode:
            raise subprocess.CalledProcessError(program.returncode, program.args)
        output.seek(0)
        return Usage(seconds, peak, output.read())


def in_release() -> tuple[str, ...]:
    """The start of a command that runs in the last release's source, which git unpacks into the scratch folder."""
    folder = SCRATCH.absolute() / RELEASE
    if not folder.exists():
        archive = subprocess.run(["git", "archive", f"--prefix={RELEASE}/", RELEASE], capture_output=True, check=True)
        SCRATCH.mkdir(parents=True, exist_ok=True)
        subprocess.run(["tar", "-x", "-C", SCRATCH], input=archive.stdout, check=True)
    return "env", "-C", str(folder), f"PYTHONPATH={folder / 'src'}"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    machine = f"{os.cpu_count()} {platform.machine()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB"
    print(f"\n{title} ({machine})\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
