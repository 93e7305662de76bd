"""Builds a model's graph from encoded rows to scores, in plain ops that ONNX has too."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from ctrmill.formats.core.columns.batch import Batch
from ctrmill.train.data.fields import Fields, IdRanges
from ctrmill.train.embeddings.tables import Arrays, Tensors
from ctrmill.train.inference.export.quantization import ServedTable
from ctrmill.train.inference.scorer import Scorer
from ctrmill.train.models.click import Model

PADDING = -1


def input_specs(fields: Fields) -> dict[str, tf.TensorSpec]:
    """Describe the graph's inputs. `dense` and `sparse` have the kept fields; a list is padded, or one for all."""
    found: dict[str, tuple[list[int | None], tf.DType]] = {
        "dense": ([None, len(fields.numeric)], tf.float32),
        "vectors": ([None, sum(fields.vectors.values())], tf.float32),
        "sparse": ([None, len(fields.kept(fields.schema.sparse))], tf.int64),
        **{f"list_{at}": ([None, None], tf.int64) for at in range(len(fields.lists))},
    }
    return {name: tf.TensorSpec(shape, dtype, name) for name, (shape, dtype) in found.items() if shape[1] != 0}


def input_fields(fields: Fields) -> dict[str, tuple[str, ...]]:
    """Give the fields that each of the graph's inputs holds."""
    found = {"dense": fields.numeric, "vectors": tuple(fields.vectors), "sparse": fields.kept(fields.schema.sparse)}
    found |= {f"list_{at}": (name,) for at, name in enumerate(fields.lists)}
    return {name: held for name, held in found.items() if held}


def inputs_of(batch: Batch, fields: Fields) -> Arrays:
    """Lay out stored rows as the graph's inputs."""
    schema, found = fields.schema, {}
    for name, held in input_fields(fields).items():
        if name == "vectors":
            found[name] = np.hstack([batch.vectors[schema.vector_names.index(each)] for each in held])
        elif name in ("dense", "sparse"):
            found[name] = getattr(batch, name)[:, [getattr(schema, name).index(each) for each in held]]
        else:
            lists = batch.lists[schema.lists.index(held[0])]
            lengths = np.asarray(lists.value_lengths())
            found[name] = np.full((len(batch), lengths.max(initial=0)), PADDING, np.int64)
            found[name][np.arange(found[name].shape[1]) < lengths[:, None]] = np.asarray(lists.flatten())
    return found


def _rows_of(ranges: IdRanges, ids: tf.Tensor) -> tf.Tensor:
    """Do `IdRanges.rows_of` in the graph, by an unrolled binary search. Every id must have a row."""
    starts, _, shifts = ranges.bounds
    at = tf.zeros_like(ids)
    for bit in reversed(range((len(starts) - 1).bit_length())):
        further = tf.minimum(at + (1 << bit), len(starts) - 1)
        at = tf.where(ids >= tf.gather(starts, further), further, at)
    return ids - (tf.gather(shifts, at) if len(starts) > 1 else shifts[0])


@dataclass(frozen=True)
class ModelGraph:
    """Call it with the inputs of `input_specs` to get the scorer's outputs, from `tables` in place of its own."""

    scorer: Scorer
    tables: Mapping[str, ServedTable]

    @staticmethod
    def as_trained(scorer: Scorer) -> "ModelGraph":
        """Use the scorer's own tables, which must be on one CPU tower."""
        tables = scorer.network.tables.items()
        return ModelGraph(scorer, {name: ServedTable(table.variables[0]["weights"]) for name, table in tables})

    def __call__(self, inputs: Tensors) -> Tensors:
        model, held = self.scorer.model, input_fields(self.scorer.model.fields)
        assert isinstance(model, Model)
        sizes = tf.stack([tf.shape(each, tf.int64)[0] for each in inputs.values()])
        rows = tf.reduce_max(sizes) * tf.minimum(tf.reduce_min(sizes), 1)
        arrays = {"dense": tf.zeros([rows, 0])} | {name: inputs[name] for name in ("dense", "vectors") if name in held}
        for spec in model.table_specs:
            for array in spec.inputs:
                names, key = model.input_layout.id_arrays[array], f"{spec.name}:{array}"
                if names[0] not in model.fields.lists:
                    ids = inputs["sparse"]
                    if names != held["sparse"]:
                        ids = tf.gather(ids, [held["sparse"].index(name) for name in names], axis=1)
                    arrays[key] = self.tables[spec.name].read(_rows_of(spec.ids, ids))
                    continue
                ids = inputs[f"list_{model.fields.lists.index(names[0])}"]
                ids = tf.pad(ids, [[0, 0], [0, tf.maximum(1 - tf.shape(ids)[1], 0)]], constant_values=PADDING)
                present = ids >= 0
                items = self.tables[spec.name].read(_rows_of(spec.ids, tf.where(present, ids, spec.ids.bounds[0][0])))
                mask = tf.cast(present, tf.float32)[:, :, None]
                mean = tf.reduce_sum(items * mask, 1) / tf.maximum(tf.reduce_sum(mask, 1), 1)
                index = tf.where(present, tf.reshape(tf.range(tf.size(ids, tf.int64)), tf.shape(ids)), np.int64(-1))
                own = tf.minimum(tf.range(rows), tf.shape(ids, tf.int64)[0] - 1)  # a shared list is pooled once
                arrays |= {key: tf.reshape(items, [-1, spec.dim]), f"{key}.mean": tf.gather(mean, own)}
                arrays |= {f"{array}.index": tf.gather(index, own), f"{array}.present": present}
        return self.scorer.outputs(model.forward(arrays))
