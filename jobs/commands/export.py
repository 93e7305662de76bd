"""`ctrmill export`."""

from dataclasses import dataclass
from itertools import product
from typing import Annotated

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import UsageError, require_choice, require_extra
from ctrmill.jobs.flags import Flag, Lines, Location, Plugin, RunFolder, Shown, shared_with
from ctrmill.jobs.starting import start
from ctrmill.train.inference.export.origin import Format, Quantize, Quantized
from ctrmill.train.runs.run import Run
from ctrmill.train.tasks.kinds import RANKING_METRICS
from ctrmill.train.vectors.results import ExportedVectors


@dataclass(frozen=True)
class Exported(Shown):
    path: str
    version: int
    inputs: dict[str, str]  # by column of the logs: its name in `serving_default`
    raw_rows: int  # that it was checked on
    stored_rows: int
    difference: float  # the largest from a score of `predict`
    format: str
    bytes: int | None
    quantized: Quantized | None

    def lines(self) -> Lines:
        if self.format == "retriever":
            yield f"Exported {self.path}, for `ctrmill serve --retrieve`."
            return
        yield (
            f"Exported {self.path}, with {len(set(self.inputs.values())):,} inputs. On {self.raw_rows:,} raw and "
            f"{self.stored_rows:,} stored rows, its scores are within {self.difference:.1e} of those of `predict`"
            f"{' with the same rounded tables' * bool(self.quantized)}."
        )
        if renamed := [(column, name) for column, name in self.inputs.items() if column != name]:
            yield terminal.table(("column", "input"), renamed)
        if cost := self.quantized:
            rows: list[tuple[object, ...]] = [("bytes in tables", cost.table_bytes_before, cost.table_bytes)]
            for (task, before), (key, metric) in product(cost.before.items(), RANKING_METRICS.items()):
                if before.get(key) is not None:
                    rows.append((f"{metric.title} of {task}", f"{before[key]:.6f}", f"{cost.after[task][key]:.6f}"))
            yield terminal.table(("", "as trained", cost.type), rows)


def export(
    run: RunFolder,
    *,
    out: Annotated[Location, Flag("The model's folder. Each export adds the next numbered folder to it.", "DIR")],
    plugin: Plugin = (),
    quantize: Annotated[Quantize | None, Flag("Store the tables in this type, and report what that costs.")] = None,
    format: Annotated[Format, Flag("An ONNX model takes encoded rows, and needs the extra `onnx`.")] = "savedmodel",
) -> Exported | ExportedVectors:
    """Write a SavedModel that takes raw values, and needs only TensorFlow.

    A retrieval run's export is for `serve --retrieve`. For a word2vec run, write its vectors to DIR itself, in the
    word2vec formats and for the embedding projector.
    """
    require_choice("--format", format, Format)
    if quantize is not None:
        require_choice("--quantize", quantize, Quantize)
    if format == "onnx":
        require_extra("onnx", "--format onnx", "tf2onnx", "onnxruntime")
    opened = Run.open(run)
    if (opened.retrieves or opened.architecture == "word2vec") and (quantize or format == "onnx"):
        raise UsageError(
            f"A {opened.architecture} run has an export of its own form. Leave out --quantize and --format."
        )
    if not opened.retrieves:
        start(plugin)
    if opened.architecture == "word2vec":
        from ctrmill.train.vectors import export as vectors

        return vectors.export(opened, out)
    if opened.retrieves:
        from ctrmill.train.retrieval import export as retrieval

        folder, origin = retrieval.export(opened, out)
    else:
        from ctrmill.train.inference.export import export as serving

        folder, origin = serving.export(opened, out, format, quantize)
    stored = shared_with(Exported, vars(origin) | vars(origin.checked))
    return Exported(folder, int(folder.rpartition("/")[2]), **stored)
