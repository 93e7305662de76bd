"""Names the columns that an export takes, and brings each signature's inputs to one form, `Raw`.

A column holds a value for each of the B rows, or a single value that they all share. Columns of one kind travel
together, so the graph does not grow with their number.
"""

import keyword
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from ctrmill.formats.features import cells
from ctrmill.formats.features.groups import Lists
from ctrmill.formats.features.recipe import Recipe
from ctrmill.train.embeddings.tables import Tensors

InputKind = Literal["number", "text", "list", "vector"]


def columns(recipe: Recipe) -> dict[str, InputKind]:
    """List the raw columns that a recipe reads for its fields, each with its kind."""
    found: dict[str, InputKind] = dict.fromkeys(recipe.numeric, "number")
    found |= dict.fromkeys(recipe.schema.vector_names, "vector")
    found |= {name: "text" for group in recipe.categories for name in group.fields}
    found |= {name: "number" if group.time_format.unit else "text" for group in recipe.times for name in group.fields}
    return found | dict.fromkeys(recipe.schema.lists, "list")


def of_kind(recipe: Recipe, kind: InputKind) -> list[str]:
    return [name for name, own in columns(recipe).items() if own == kind]


def _identifier(name: str) -> str:
    name = re.sub(r"(?a)\W", "_", name)
    return name if name[0].isalpha() and name != "self" and not keyword.iskeyword(name) else f"field_{name}"


def input_names(fields: Collection[str]) -> dict[str, str]:
    """Name each column's input. TensorFlow wants Python parameters in ASCII that differ in more than case."""
    plain = {name: _identifier(name) for name in fields}
    taken = set()
    for name in sorted(fields, key=lambda name: plain[name] != name):  # a name that is allowed has the first claim
        while plain[name].lower() in taken:
            plain[name] += "_"
        taken.add(plain[name].lower())
    return plain


def specs(recipe: Recipe, number: tf.DType) -> list[tf.TensorSpec]:
    """Describe a signature's inputs, in the order of `columns`, with numbers of the type `number`."""
    kinds, lengths = columns(recipe), dict(recipe.schema.vectors)
    return [
        tf.TensorSpec([None, lengths[column]], tf.float32, name)
        if column in lengths
        else tf.TensorSpec([None], number if kinds[column] == "number" else tf.string, name)
        for column, name in input_names(kinds).items()
    ]


@dataclass(frozen=True)
class PackedColumns:
    """The values of several columns, end to end in one tensor."""

    names: Sequence[str]
    values: tf.Tensor
    sizes: tf.Tensor  # int64 [columns]: each is 1 or B

    @staticmethod
    def of(given: Tensors, dtype: tf.DType) -> "PackedColumns":
        values = list(given.values())
        sizes = tf.concat([np.zeros(0, np.int64), *(tf.shape_n(values, tf.int64) if values else ())], 0)
        return PackedColumns(list(given), tf.concat([tf.zeros([0], dtype), *values], 0), sizes)

    @staticmethod
    def of_matrix(names: Sequence[str], matrix: tf.Tensor) -> "PackedColumns":
        """Make the columns from [columns, B]."""
        return PackedColumns(names, tf.reshape(matrix, [-1]), tf.fill([len(names)], tf.shape(matrix, tf.int64)[1]))

    @staticmethod
    def joined(pieces: Sequence["PackedColumns"]) -> "PackedColumns":
        values, sizes = zip(*((each.values, each.sizes) for each in pieces), strict=True)
        return PackedColumns(
            [name for each in pieces for name in each.names], tf.concat(values, 0), tf.concat(sizes, 0)
        )

    def holding(self, values: tf.Tensor) -> "PackedColumns":
        return PackedColumns(self.names, values, self.sizes)

    def owners(self) -> tf.Tensor:
        """Give, for each value, the place of its column in `names`."""
        return tf.searchsorted(tf.cumsum(self.sizes), tf.range(tf.size(self.values, tf.int64)), "right")

    def only(self, names: Sequence[str]) -> "PackedColumns":
        if list(names) == list(self.names):
            return self
        starts, sizes = self._spans(names)
        return PackedColumns(names, tf.gather(self.values, tf.ragged.range(starts, starts + sizes).values), sizes)

    def matrix(self, names: Sequence[str], rows: tf.Tensor) -> tf.Tensor:
        """Lay out the named columns as [columns, B], with each shared value repeated."""
        starts, sizes = self._spans(names)
        return tf.gather(self.values, starts[:, None] + tf.minimum(tf.range(rows), sizes[:, None] - 1))

    def _spans(self, names: Sequence[str]) -> tuple[tf.Tensor, tf.Tensor]:
        known = {name: at for at, name in enumerate(self.names)}
        places = np.array([known[name] for name in names], np.int64)
        return tf.gather(tf.cumsum(self.sizes, exclusive=True), places), tf.gather(self.sizes, places)


@dataclass(frozen=True)
class Raw:
    """A request's values, as logs would hold them."""

    rows: tf.Tensor  # B
    numbers: PackedColumns  # float64
    texts: PackedColumns
    lists: Mapping[str, tf.RaggedTensor]  # [1 or B, items] of text
    vectors: Tensors  # [1 or B, length]


def traced_once(recipe: Recipe, work: Callable[[Raw], Any]) -> Callable[[Raw], Any]:
    """Make `work` one function of the graph. All signatures then call it, and it is traced, saved and loaded once."""
    numbers, texts, lists, vectors = (of_kind(recipe, kind) for kind in ("number", "text", "list", "vector"))
    signature = [
        tf.TensorSpec([], tf.int64),
        [tf.TensorSpec([None], tf.float64), tf.TensorSpec([len(numbers)], tf.int64)],
        [tf.TensorSpec([None], tf.string), tf.TensorSpec([len(texts)], tf.int64)],
        [tf.RaggedTensorSpec([None, None], tf.string)] * len(lists),
        [tf.TensorSpec([None, length]) for _, length in recipe.schema.vectors],
    ]

    def of_tensors(rows: tf.Tensor, *parts: list[Any]) -> Any:
        listed, floats = dict(zip(lists, parts[2], strict=True)), dict(zip(vectors, parts[3], strict=True))
        return work(Raw(rows, PackedColumns(numbers, *parts[0]), PackedColumns(texts, *parts[1]), listed, floats))

    traced = tf.function(of_tensors, signature, autograph=False)

    def of_raw(raw: Raw) -> Any:
        singles = ([own.values, own.sizes] for own in (raw.numbers, raw.texts))
        return traced(raw.rows, *singles, [*raw.lists.values()], [*raw.vectors.values()])

    return of_raw


def trimmed(text: tf.Tensor) -> tf.Tensor:
    spaces = f"[{cells.SPACES}]+"
    return tf.strings.regex_replace(text, f"^{spaces}|{spaces}$", "")  # `strip` would also take \v and \f


def read_numbers(text: tf.Tensor) -> tf.Tensor:
    """Parse text as float64, with a decimal point. Any other text gives NaN."""
    text = tf.strings.regex_replace(trimmed(text), *cells.CURRENCY)
    text = tf.strings.regex_replace(tf.strings.lower(text), "−", "-")
    for word, digit in (("false", "0"), ("true", "1")):
        text = tf.where(text == word, digit, text)
    return tf.strings.to_number(tf.where(tf.strings.regex_full_match(text, cells.DECIMAL), text, "nan"), tf.float64)


def _split(text: tf.Tensor, rule: Lists) -> tf.RaggedTensor:
    cell = tf.strings.regex_replace(trimmed(text), cells.BRACKETS, "") if rule.brackets else text
    return tf.strings.split(cell, rule.separator)


def from_columns(recipe: Recipe, given: Sequence[tf.Tensor]) -> Raw:
    """Make `Raw` from the inputs that `specs` describes. Inputs of unequal lengths fail the request."""
    kinds = columns(recipe)
    named = dict(zip(kinds, given, strict=True))
    numbers, texts, lists, vectors = (
        {name: named[name] for name in of_kind(recipe, kind)} for kind in ("number", "text", "list", "vector")
    )
    spelled = any(each.dtype == tf.string for each in numbers.values())
    single = PackedColumns.of(numbers, tf.string if spelled else tf.float64), PackedColumns.of(texts, tf.string)
    others = [tf.shape(each, tf.int64)[:1] for each in (*lists.values(), *vectors.values())]
    sizes = tf.concat([single[0].sizes, single[1].sizes, *others], 0)
    rows = tf.reduce_max(sizes) * tf.sign(tf.reduce_min(sizes))
    rule = "Every input must hold one value for each row, or a single value for all of them."
    with tf.control_dependencies([tf.Assert(tf.reduce_all((sizes == rows) | (sizes == 1)), [rule])]):
        rows = tf.identity(rows)
    return Raw(
        rows,
        single[0].holding(read_numbers(single[0].values)) if spelled else single[0],
        single[1],
        {name: _split(lists[name], rule) for rule in recipe.lists for name in rule.fields},
        vectors,
    )
