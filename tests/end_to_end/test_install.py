"""The package as users get it: installed outside the checkout, with no network."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ctrmill

CHECKOUT = Path(__file__).parents[2]
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")

pytestmark = pytest.mark.slow


def call(*command, cwd, **environment):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A copy of what a build reads, with its links, so that the build leaves nothing in the checkout."""
    folder = tmp_path / "source"
    for name in ("src", "formats", "etl", "train", "jobs"):
        ignored = shutil.ignore_patterns("__pycache__", "*.egg-info")
        shutil.copytree(CHECKOUT / name, folder / name, symlinks=True, ignore=ignored)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(CHECKOUT / name, folder)
    return folder


def wheel(source):
    call(*PIP, "wheel", *OFFLINE, "--wheel-dir", "dist", ".", cwd=source)
    return next(source.glob("dist/*.whl"))


def git_url(source):
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (("init",), ("add", "."), ("commit", "-m", "Test")):
        call(*git, *command, cwd=source, GIT_CONFIG_GLOBAL=os.devnull)
    return f"git+{source.as_uri()}"


def install(package, site):
    call(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, package, cwd=site.parent)
    return {path.relative_to(site): path.read_bytes() for path in (site / "ctrmill").rglob("*") if path.is_file()}


def test_a_wheel_and_a_git_url_install_the_same_files_which_run_the_whole_chain(source, tmp_path):
    site = tmp_path / "site"
    assert install(git_url(source), tmp_path / "from-git") == install(wheel(source), site)
    shutil.rmtree(source)
    for kernel in (path for name in ("formats", "etl", "train") for path in (CHECKOUT / name).rglob("*.nb[ic]")):
        (folder := site / "ctrmill" / kernel.parent.relative_to(CHECKOUT)).mkdir(parents=True, exist_ok=True)
        shutil.copy(kernel, folder)  # Numba takes it for the same source, and need not compile it again
    place = {"cwd": tmp_path, "PYTHONPATH": str(site)}
    assert call(sys.executable, "-c", "import ctrmill; print(*ctrmill.__path__)", **place) == f"{site / 'ctrmill'}\n"
    log = ctrmill.synth(rows=1000, out=tmp_path / "log.tsv").path
    command = (sys.executable, site / "bin/ctrmill", "run", log, "--out", "out", "--model", "lr", "--epochs", 1)
    found = json.loads(call(*command, "--json", **place))
    assert found["evaluate"]["rows"] == 100
    assert f"{found['evaluate']['auc']:.4f}" in (tmp_path / "out/run/report.html").read_text()


def test_help_loads_neither_engine(tmp_path):
    code = (
        "import atexit, sys; from ctrmill.jobs.cli import main;"
        "atexit.register(lambda: print({'pyspark', 'tensorflow', 'keras'} & set(sys.modules))); main(['--help'])"
    )
    shown = call(sys.executable, "-c", code, cwd=tmp_path)
    assert "evaluate" in shown
    assert shown.endswith("set()\n")
