"""Publishes a run in the next numbered folder, where TensorFlow Serving finds it whole or not at all."""

import re
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from ctrmill.formats.core import documents, files, terminal
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.folders import new_folder
from ctrmill.formats.features.groups import Lists
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.features.vocabulary import known_values, read_vocabulary
from ctrmill.train.devices.towers import Towers
from ctrmill.train.inference.export.check import Checked, check
from ctrmill.train.inference.export.recipe import columns
from ctrmill.train.inference.export.servable import EXAMPLES, RAW, Servable, input_names
from ctrmill.train.inference.predictor import Predictor, recipe_of
from ctrmill.train.runs.run import Run

LAYOUT = 1
GRAPH = "saved_model.pb"  # on an object store it is written last, and marks the folder as whole
ORIGIN = "assets.extra/ctrmill.json"  # TensorFlow leaves that folder to its users


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Where an export came from, and what it takes."""

    layout: int = LAYOUT
    run: str
    step: int
    datasets: tuple[str, ...]
    inputs: dict[str, str]  # by column of the logs: its name in the raw signature
    checked: Checked


def _next_number(path: str) -> int:
    if not files.is_uri(path) and (magic := re.search(r"[*?\[\\]", path)):
        raise UsageError(
            f"TensorFlow takes '{magic[0]}' for a pattern, and loads no model from {path}. Choose another."
        )
    if files.info(path).is_file or files.exists(files.join(path, GRAPH)):
        raise UsageError(f"{path} cannot hold numbered versions. Give --out the folder above them, or a new one.")
    files.check_writable(path)
    taken = (int(entry.base_name) for entry in files.children(path) if re.fullmatch("[0-9]+", entry.base_name))
    return max(taken, default=0) + 1


def _warn_of_split_items(recipe: Recipe, vocabulary: pa.Table) -> None:
    for name, rule in columns(recipe).items():
        if isinstance(rule, Lists):
            values = known_values(vocabulary, name)["value"]
            if pc.any(pc.match_substring(values, rule.separator)).as_py():
                terminal.log.warning(f"Items of '{name}' hold '{rule.separator}', where {RAW} splits. Use {EXAMPLES}.")


def export(run: Run, out: files.Location) -> tuple[str, Origin]:
    base = files.absolute(out)
    folder, recipe = files.join(base, str(_next_number(base))), recipe_of(run)
    vocabulary = read_vocabulary(run.encoding.vocabulary)
    _warn_of_split_items(recipe, vocabulary)
    files.warn_of_leftovers(folder)
    predictor = Predictor(run, Towers(1, "cpu"))  # a table that was sharded may fit on no one GPU
    with new_folder(folder, last=GRAPH) as staged, tf.device("CPU:0"):
        terminal.log.info("Saving the model.")
        try:
            Servable(predictor, vocabulary).save(staged)
        except tf.errors.OpError as error:  # TensorFlow's own file errors are no `OSError`s
            if staged not in error.message:
                raise
            cause = error.message.rpartition("; ")[2].partition(" [Op:")[0].splitlines()[0]
            raise OSError(f"{folder} cannot be written: {cause}. Make room there, or choose another place.") from error
        terminal.log.info("Checking it against `predict`.")
        origin = Origin(
            run=run.name,
            step=run.best.state.step,
            datasets=tuple(data.id for data in run.record.data),
            inputs=input_names(columns(recipe)),
            checked=check(staged, run, predictor, vocabulary),
        )
        documents.write_json(files.join(staged, ORIGIN), origin)
    return folder, origin
