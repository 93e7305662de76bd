"""A model's folder of numbered exports, and what each says of itself. Reading them needs no TensorFlow."""

import re
from dataclasses import dataclass
from typing import Literal

from ctrmill.formats.core import files
from ctrmill.formats.core.documents import Document
from ctrmill.formats.core.errors import UsageError
from ctrmill.train.tasks.metrics import Metrics

Format = Literal["savedmodel", "onnx"]
Quantize = Literal["int8", "float16"]

LAYOUT = 2
GRAPHS = {"savedmodel": "saved_model.pb", "onnx": "model.onnx"}  # on an object store, written last to mark it whole
ORIGIN = "assets.extra/ctrmill.json"  # TensorFlow leaves that folder to its users


@dataclass(frozen=True)
class Checked(Document):
    raw_rows: int
    stored_rows: int  # 0 if the store is gone
    difference: float  # the largest, between scores. A target's is relative to its size or its standard deviation


@dataclass(frozen=True)
class Quantized(Document):
    """What rounding the tables saved, and what it cost."""

    type: Quantize
    table_bytes_before: int
    table_bytes: int
    before: dict[str, Metrics]  # by task, on held-out rows, if there are any
    after: dict[str, Metrics]


@dataclass(frozen=True, kw_only=True)
class Origin(Document):
    """Where an export came from, and what it takes."""

    layout: int = LAYOUT
    run: str
    step: int
    datasets: tuple[str, ...]
    inputs: dict[str, str]  # each column's input in the raw signature; in ONNX, the input that holds each field
    checked: Checked
    format: Format = "savedmodel"
    quantized: Quantized | None = None
    bytes: int | None = None


def numbers(path: str) -> list[int]:
    return sorted(int(entry.base_name) for entry in files.children(path) if re.fullmatch("[0-9]+", entry.base_name))


def next_number(path: str) -> int:
    if not files.is_uri(path) and (magic := re.search(r"[*?\[\\]", path)):
        raise UsageError(
            f"TensorFlow takes '{magic[0]}' for a pattern, and loads no model from {path}. Choose another."
        )
    if files.info(path).is_file or any(files.exists(files.join(path, name)) for name in GRAPHS.values()):
        raise UsageError(f"{path} cannot hold numbered versions. Give --out the folder above them, or a new one.")
    files.check_writable(path)
    return max(numbers(path), default=0) + 1
