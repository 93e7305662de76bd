"""Runs the examples of a page of the manual, in order, in the working folder."""

import re
import shlex
import subprocess
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def run_page(name, cli, most_rows=None):
    """Each command's outcome, and the names that the Python examples left. `most_rows` caps what is generated."""
    outcomes, names, page = [], {}, (DOCS / name).read_text(encoding="utf-8")
    for language, code in re.findall(r"(?s)```(sh|python|toml)\n(.*?)```", page):
        if language == "toml" and (saved := re.search(rf"{re.escape(code)}```\s+With that saved as `(.*?)`", page)):
            Path(saved[1]).write_text(code, encoding="utf-8")
        if language == "python":
            exec(code, names)
        for line in code.splitlines() if language == "sh" else ():
            program, *words = shlex.split(line, comments=True)
            if words[:1] == ["demo"] or "benchmarks." in line:  # too long, and the demo has a test of its own
                continue
            if program != "ctrmill":
                subprocess.run(line, shell=True, check=True)
                continue
            if most_rows and words[0] == "synth":
                words[words.index("--rows") + 1] = most_rows
            outcomes.append(cli(*words))
            assert outcomes[-1].code == 0, (line, outcomes[-1].err)
    return outcomes, names
