"""`ctrmill demo`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.storage import files
from ctrmill.jobs.commands.run import RUN, Ran, run
from ctrmill.jobs.commands.synth import synth
from ctrmill.jobs.flags import Flag, Lines, Location
from ctrmill.train import report
from ctrmill.train.report.findings import GeneratedData
from ctrmill.train.runs.run import RECORD, Run

ROWS = {"train": 400_000, "valid": 30_000, "test": 50_000}
EPOCHS = 2  # DeepFM needs some 700 steps to find the pair of fields that matter only together


@dataclass(frozen=True)
class Demo(Ran):
    best_auc: float | None  # of the true probabilities, on the test rows

    def lines(self) -> Lines:
        auc, best = terminal.cell(self.evaluate and self.evaluate.auc), terminal.cell(self.best_auc)
        yield from (*super().lines(), "")
        yield f"This data is generated, with a planted signal. Test AUC is {auc}, and the best attainable is {best}."


def demo(*, out: Annotated[Location, Flag("The demo's folder.", "DIR")] = "out/demo") -> Demo:
    """Try the whole chain on generated logs. An earlier demo in the same folder is replaced."""
    if files.is_uri(path := files.absolute(out)):
        raise UsageError(f"{path}: the demo generates its logs in a local folder. Choose one for --out.")
    root = Path(path)
    logs = {split: root / "generated" / f"demo-{split}.tsv" for split in ROWS}
    if (root / RUN / RECORD).exists():
        inputs = Run.open(root / RUN).encoding.manifest.inputs
        if {Path(log.path).name for log in inputs} != {path.name for path in logs.values()}:
            raise UsageError(f"{root / RUN} holds a run that is not the demo's. Choose another --out.")
    terminal.log.info(f"Generating {sum(ROWS.values()):,} Criteo-shaped rows in {root / 'generated'}.")
    made = {
        split: synth(rows=rows, out=logs[split], seed=seed, overwrite=True)
        for seed, (split, rows) in enumerate(ROWS.items())
    }
    ran = run(
        logs["train"], valid=logs["valid"], test=logs["test"], out=root, model="deepfm", epochs=EPOCHS, overwrite=True
    )
    report.add(Run.open(root / RUN), GeneratedData(best_auc=made["test"].best_auc))
    return Demo(**vars(ran), best_auc=made["test"].best_auc)
