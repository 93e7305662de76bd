"""Publishes a run in the next numbered folder, where TensorFlow Serving finds it whole or not at all."""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from ctrmill.formats.core import terminal
from ctrmill.formats.core.metadata import documents
from ctrmill.formats.core.storage import files
from ctrmill.formats.core.storage.publisher import new_folder
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.features.vocabulary import known_values, read_vocabulary
from ctrmill.formats.store.manifest import Manifest
from ctrmill.formats.store.versions import MANIFEST, VOCABULARY, Version
from ctrmill.train.data import parts
from ctrmill.train.devices.towers import Towers
from ctrmill.train.inference import scoring
from ctrmill.train.inference.export import check, inputs, onnx, probes, quantization, servable, warmup
from ctrmill.train.inference.export.origin import (
    GRAPHS,
    ORIGIN,
    Checked,
    Exports,
    Format,
    Origin,
    Quantize,
    Quantized,
)
from ctrmill.train.inference.export.scorer import Scorer, input_fields
from ctrmill.train.inference.predictor import Predictor, recipe_of
from ctrmill.train.runs.run import Run


def _warn_of_split_items(recipe: Recipe, manifest: Manifest, vocabulary: pa.Table) -> None:
    owners = {field.name: field.owner for field in manifest.fields}
    for name, separator in ((name, rule.separator) for rule in recipe.lists for name in rule.fields):
        if pc.any(pc.match_substring(known_values(vocabulary, owners[name])["value"], separator)).as_py():
            terminal.log.warning(
                f"Items of '{name}' hold '{separator}', where {servable.RAW} splits. Use {servable.EXAMPLES}."
            )


def _quantize(predictor: Predictor, kind: Quantize, versions: list[Version]) -> tuple[Scorer, Quantized]:
    """Rounds the predictor's tables too, and measures what that costs on the validation rows, or else the test rows."""
    network, held_out = predictor.network, (parts.of_split(versions, split) for split in ("valid", "test"))
    rows = next(filter(parts.count_rows, held_out), [])
    before = scoring.metrics(network, rows)
    size = sum(quantization.as_trained(table).bytes for table in network.tables.values())
    tables = {name: quantization.quantized(table, kind) for name, table in network.tables.items()}
    if not before:
        terminal.log.warning("The run has no held-out rows at hand, so what the rounding costs was not measured.")
    cost = Quantized(kind, size, sum(table.bytes for table in tables.values()), before, scoring.metrics(network, rows))
    return Scorer(predictor.model, tables), cost


def _save(
    folder: str, predictor: Predictor, scorer: Scorer, run: Run, versions: list[Version], format: Format
) -> Checked:
    recipe, vocabulary = predictor.recipe, read_vocabulary(run.encoding.vocabulary)
    raw = probes.draw(recipe, predictor.manifest, vocabulary)
    terminal.log.info("Saving the model, and checking it against `predict`.")
    if format == "onnx":
        onnx.save(folder, scorer)
        for name in (MANIFEST, VOCABULARY):  # what its callers encode rows by
            files.copy(run.at("encoding", name), files.join(folder, "assets.extra", name))
        return check.check_onnx(folder, predictor, versions, raw)
    _warn_of_split_items(recipe, predictor.manifest, vocabulary)
    servable.save(folder, predictor, scorer, vocabulary)
    requests = check.requests(raw, recipe)
    warmup.write(folder, requests)
    return check.check_saved_model(folder, predictor, versions, raw, requests)


def export(
    run: Run, out: files.Location, format: Format = "savedmodel", quantize: Quantize | None = None
) -> tuple[str, Origin]:
    exports, recipe = Exports(files.absolute(out)), recipe_of(run)
    folder = exports.at(exports.next_number())
    exports.require_format(format)
    files.warn_of_leftovers(folder)
    predictor = Predictor(run, Towers(1, "cpu"))  # a table that was sharded may fit on no one GPU
    model, versions = predictor.model, check.own_versions(run)
    with new_folder(folder, last=GRAPHS[format]) as staged, tf.device("CPU:0"):
        tables = {name: quantization.as_trained(table) for name, table in predictor.network.tables.items()}
        scorer, cost = _quantize(predictor, quantize, versions) if quantize else (Scorer(model, tables), None)
        try:
            checked = _save(staged, predictor, scorer, run, versions, format)
        except tf.errors.OpError as error:  # TensorFlow's own file errors are no `OSError`s
            if staged not in error.message:
                raise
            cause = error.message.rpartition("; ")[2].partition(" [Op:")[0].splitlines()[0]
            raise OSError(f"{folder} cannot be written: {cause}. Make room there, or choose another place.") from error
        encoded = {field: name for name, held in input_fields(model.fields).items() for field in held}
        origin = Origin(
            run=run.name,
            step=run.best.state.step,
            datasets=tuple(data.id for data in run.record.data),
            inputs=encoded if format == "onnx" else inputs.input_names(inputs.columns(recipe)),
            checked=checked,
            format=format,
            quantized=cost,
            bytes=sum(path.stat().st_size for path in Path(staged).rglob("*") if path.is_file()),
        )
        documents.write_json(files.join(staged, ORIGIN), origin)
    return folder, origin
