"""Tells of a night: on the job's page, to its `after` command, and to MLflow. If those two fail, the night stands."""

import json
import os
import posixpath
import re
import subprocess
from collections.abc import Sequence
from dataclasses import asdict

from ctrmill.formats.core import terminal
from ctrmill.formats.core.storage import files
from ctrmill.jobs.nightly import page
from ctrmill.jobs.nightly.days import Day
from ctrmill.jobs.nightly.health import health
from ctrmill.jobs.nightly.job import RUNS, Job, Mlflow
from ctrmill.jobs.nightly.state import JobState, Night
from ctrmill.train.runs.run import Run
from ctrmill.train.tasks.kinds import kind_of

COMMAND_SECONDS = 600


def tell(job: Job, path: str, night: Night, state: JobState, days: Sequence[Day], warnings: Sequence[str]) -> None:
    """`after` runs beside the job's file `path`, with no shell. It gets JSON on its input, and prints to stderr."""
    page.write(job, state, found := health(job, state, days))
    if job.mlflow:
        _log_to_mlflow(job, job.mlflow, night)
    if job.after:
        result = json.dumps({"night": asdict(night), "health": asdict(found), "warnings": warnings}).encode()
        folder = None if files.is_uri(path) else posixpath.dirname(path)
        try:
            subprocess.run(job.after, input=result, stdout=2, cwd=folder, timeout=COMMAND_SECONDS, check=True)
        except (OSError, subprocess.SubprocessError) as error:
            terminal.log.warning(f"The command after {night.day} failed: {error}")


def _log_to_mlflow(job: Job, where: Mlflow, night: Night) -> None:
    """Log a night as one run, with its settings, its metrics on the test rows and what became of it."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    figures = {"rows": night.rows, "ids": night.ids}
    for prefix, tasks in (("test", night.tasks), ("served", night.served_tasks)):
        for name, task in (tasks or {}).items():
            safe = re.sub(r"[^\w -]", "_", name)  # MLflow takes few other characters
            keys = (metric.key for metric in kind_of(task).metrics)
            figures |= {f"{prefix}/{safe}/{key.replace('@', '_at_')}": task[key] for key in keys}
    tags = {f"ctrmill.{key}": getattr(night, key) for key in ("day", "status", "reason", "version", "run", "export")}
    settings = Run.open(job.at(RUNS, night.run)).record.settings if night.run else {}
    try:
        client = MlflowClient(where.uri)
        found = client.get_experiment_by_name(where.experiment)
        experiment = found.experiment_id if found else client.create_experiment(where.experiment)
        run = client.create_run(experiment, tags={k: str(v) for k, v in tags.items() if v}, run_name=night.day).info
        metrics = [Metric(k, v, run.start_time, night.number) for k, v in figures.items() if v is not None]
        client.log_batch(run.run_id, metrics, [Param(key, str(value)) for key, value in settings.items()])
        client.set_terminated(run.run_id, "FAILED" if night.refused else "FINISHED")
    except Exception as error:  # each kind of store has errors of its own
        terminal.log.warning(f"{night.day} was not logged to MLflow: {error}")
