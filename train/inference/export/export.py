"""Publishes a run in the next numbered folder, where TensorFlow Serving finds it whole or not at all."""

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
from ctrmill.train.inference.export import check, inputs, onnx, probes, quantization, servable, warmup
from ctrmill.train.inference.export.graph import ModelGraph, input_fields
from ctrmill.train.inference.export.origin import GRAPHS, Exports, Format, Origin, Quantize, Quantized
from ctrmill.train.inference.export.spellings import SPELLINGS, ListSpelling, Spellings
from ctrmill.train.inference.log_encoder import LogEncoder
from ctrmill.train.inference.scorer import Scorer
from ctrmill.train.runs.run import Run


def _warn_of_split_items(recipe: Recipe, manifest: Manifest, vocabulary: pa.Table) -> None:
    owners = {field.name: field.owner for field in manifest.fields}
    for name, separator in ((name, rule.separator) for rule in recipe.lists for name in rule.fields):
        if pc.any(pc.match_substring(known_values(vocabulary, owners[name])["value"], separator)).as_py():
            terminal.log.warning(
                f"Items of '{name}' hold '{separator}', where {servable.RAW} splits. Use {servable.EXAMPLES}."
            )


def _spellings(logs: LogEncoder) -> Spellings:
    recipe, held, own = logs.recipe, input_fields(logs.fields), logs.manifest.fields
    ids = {each.name: (each.missing_id, each.rare_id) for each in own if each.name in logs.fields.categorical}
    return Spellings(
        lists={name: ListSpelling(rule.separator, rule.brackets) for rule in recipe.lists for name in rule.fields},
        times={name: (group.time_format.format, group.zone) for group in recipe.times for name in group.fields},
        encoded={name: fields for name, fields in held.items() if fields[0] in ids},
        reserved={name: (missing, rare) for name, (missing, rare) in ids.items() if rare is not None},
    )


def _quantize(scorer: Scorer, kind: Quantize, versions: list[Version]) -> tuple[ModelGraph, Quantized]:
    """Round the tables, the scorer's too, and measure what that costs on the validation rows, or else the test rows."""
    own, held_out = scorer.network.tables, (parts.of_split(versions, split) for split in ("valid", "test"))
    before = scorer.metrics(rows := next(filter(parts.count_rows, held_out), []))
    size = sum(table.bytes for table in ModelGraph.as_trained(scorer).tables.values())
    tables = {name: quantization.quantized(table, kind) for name, table in own.items()}
    if not before:
        terminal.log.warning("The run has no held-out rows at hand, so what the rounding costs was not measured.")
    cost = Quantized(kind, size, sum(table.bytes for table in tables.values()), before, scorer.metrics(rows))
    return ModelGraph(scorer, tables), cost


def export(
    run: Run, out: files.Location, format: Format = "savedmodel", quantize: Quantize | None = None
) -> tuple[str, Origin]:
    """Save the run's model, check it against `predict`, and publish it under `out`. Gives its folder and its record."""
    logs, folder = LogEncoder.of(run), Exports(files.absolute(out)).next_folder(format)
    scorer = Scorer.load(run, Towers(1, "cpu"), shared=not quantize)  # a table that was sharded may fit on no one GPU
    recipe, vocabulary, versions = logs.recipe, read_vocabulary(run.encoding.vocabulary), check.own_versions(run)
    with new_folder(folder, last=GRAPHS[format]) as staged, tf.device("CPU:0"):
        graph, cost = _quantize(scorer, quantize, versions) if quantize else (ModelGraph.as_trained(scorer), None)
        raw = probes.draw(recipe, logs.manifest, vocabulary)
        terminal.log.info("Saving the model, and checking it against `predict`.")
        if format == "onnx":
            onnx.save(staged, graph)
            for name in (MANIFEST, VOCABULARY):  # what its callers encode rows by
                files.copy(run.at("encoding", name), files.join(staged, "assets.extra", name))
            checked = check.check_onnx(staged, logs, scorer, versions, raw)
        else:
            _warn_of_split_items(recipe, logs.manifest, vocabulary)
            requests = check.requests(raw, recipe)
            try:
                servable.save(staged, logs, graph, vocabulary)
                warmup.write(staged, requests)
                documents.write_json(files.join(staged, SPELLINGS), _spellings(logs))
            except tf.errors.OpError as error:  # TensorFlow's own file errors are no `OSError`s
                cause = error.message.rpartition("; ")[2].partition(" [Op:")[0].splitlines()[0]
                raise OSError(
                    f"{folder} cannot be written: {cause}. Make room there, or choose another place."
                ) from error
            checked = check.check_saved_model(staged, logs, scorer, versions, raw, requests)
        encoded = {field: name for name, held in input_fields(logs.fields).items() for field in held}
        names = encoded if format == "onnx" else inputs.input_names(inputs.columns(recipe))
        return folder, Origin.write(staged, run, format, names, checked, cost)
