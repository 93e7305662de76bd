"""Runs the examples of a page of the manual, in order, in the working folder. CONTRIBUTING.md gives the rules."""

import contextlib
import io
import os
import re
import shlex
import subprocess
import sys
from itertools import filterfalse
from pathlib import Path

from tests.support.processes import free_port, python

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"

BLOCK = re.compile(r"(?ms)^```(\w*)\n(.*?)^```(?:\s+With that saved as `(.*?)`)?")
_TOO_LONG = re.compile(r"make ")  # CI runs the tests so, and the demo has a test of its own


def _words(output):
    """Its lines as words, less what varies: order, rules, widths, the working folder, and any word with a digit."""
    lines = output.replace(f"{Path.cwd()}/", "").replace("─", "").splitlines()
    return sorted(re.sub(r"\S*\d\S*", "#", line).split() for line in lines if line.strip())


def _shell(line):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.check_output(line, shell=True, text=True, env=os.environ | {"PATH": path})


def _command(line, cli, most_rows):
    words = shlex.split(line, comments=True)
    if most_rows and words[1] == "synth":
        words[words.index("--rows") + 1] = most_rows
    if most_rows and words[1] in ("fit", "run"):
        words += ["--max-steps", 3, "--set", "compile=false"]  # the last --max-steps counts
    outcome = cli(*words[1:])
    allowed = (0, 4) if most_rows and "--gate" in words else (0,)  # on fewer rows, the other model may win
    assert outcome.code in allowed, (line, outcome.err)
    return outcome


def _in_background(line, stack):
    """Start a server on a free port, in place of 8000. Gives its process and that port."""
    words = [*shlex.split(line)[1:-1], "--port", port := free_port()]
    process = stack.enter_context(subprocess.Popen(python("from ctrmill.jobs.cli import main; main()", *words)))
    stack.callback(process.kill)
    return process, port


def run_page(name, cli, most_rows=None):
    """Each command's outcome, and the names that the Python examples left. `most_rows` caps what is generated.

    The name `shell` has what each of the other programs printed.
    """
    with contextlib.ExitStack() as stack:
        return _run_page(name, cli, most_rows, stack)


def _run_page(name, cli, most_rows, stack):
    outcomes, names, printed, port = [], {"shell": []}, "", 8000
    for language, code, saved in BLOCK.findall((DOCS / name).read_text(encoding="utf-8")):
        if language == "output":
            assert _words(code) == _words(printed), f"{name} shows\n{code}but its example prints\n{printed}"
        printed = ""
        if saved:
            Path(saved).write_text(code, encoding="utf-8")
        elif language == "python":
            with contextlib.redirect_stdout(io.StringIO()) as stream:
                exec(code, names)
            printed = stream.getvalue()
        for line in filterfalse(_TOO_LONG.match, code.replace("\\\n", "").splitlines() if language == "sh" else ()):
            if line.endswith(" &"):
                server, port = _in_background(line, stack)
            elif line == "kill %1":
                server.terminate()
                assert server.wait() == 0
            elif line.startswith("ctrmill "):
                outcomes.append(_command(line, cli, most_rows))
                printed += outcomes[-1].out
            else:
                names["shell"].append(_shell(line.replace("localhost:8000", f"127.0.0.1:{port}")))
                printed += names["shell"][-1]
    return outcomes, names
