"""The Open Inference Protocol's bodies. Inputs may be in JSON or in its binary extension, and outputs are in JSON."""

import math
from importlib import metadata
from typing import Any

import numpy as np
import pyarrow as pa

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.features import cells
from ctrmill.formats.logs.decoding import json_values
from ctrmill.formats.logs.decoding.json_values import Size, column_of, limit, limit_repeats
from ctrmill.jobs.server.service import MAX_ROWS, Json, Service, checked, plain
from ctrmill.train.inference.serving.model import ServedExport

_DATATYPES = {"string": "BYTES", "float32": "FP32", "float64": "FP64"}
_BINARY = {"BOOL": "?"} | {f"FP{8 * size}": f"<f{size}" for size in (2, 4, 8)}
_BINARY |= {
    f"{name}{8 * size}": f"<{code}{size}" for name, code in (("INT", "i"), ("UINT", "u")) for size in (1, 2, 4, 8)
}
_TENSOR = {"name": str, "shape": list, "datatype": str, "parameters": dict, "data": list}


def server_metadata() -> Json:
    return {"name": "ctrmill", "version": metadata.version("ctrmill"), "extensions": ["binary_tensor_data"]}


def model_metadata(service: Service, export: ServedExport, name: str) -> Json:
    """With a spec, the inputs are the events' columns that the export's inputs are made from."""
    inputs = export.inputs
    if service.store:
        inputs = {own: inputs.get(own, ("string", 0)) for own in service.store.features.rules.asked_for(inputs)}
    shapes = {own: (_DATATYPES[kind], [-1, length] if length else [-1]) for own, (kind, length) in inputs.items()}
    return {
        "name": name,
        "versions": [str(export.number)],
        "platform": "tensorflow_savedmodel",
        "inputs": [{"name": own, "datatype": kind, "shape": shape} for own, (kind, shape) in shapes.items()],
        "outputs": [{"name": own, "datatype": _DATATYPES[kind], "shape": [-1]} for own, kind in export.outputs.items()],
    }


def _decoded(name: str, datatype: str, content: memoryview) -> list[Any]:
    """The values of an input in the binary extension. Each text follows its length, in 4 bytes."""
    try:
        if datatype != "BYTES":
            return list(np.frombuffer(content, _BINARY[datatype]).tolist())
        found, at = [], 0
        while at < len(content):
            size = int.from_bytes(content[at : at + 4], "little")
            if (at := at + 4 + size) > len(content):
                raise ValueError("a text is cut short")
            found.append(str(content[at - size : at], "utf-8"))
        return found
    except ValueError as error:
        raise DataError(f"The binary data of '{name}' is not {datatype}: {error}.") from None


def _column(name: str, shape: list[Any], values: list[Any], total: Size) -> pa.Array:
    if not (1 <= len(shape) <= 2 and all(type(size) is int and size > 0 for size in shape)):
        raise DataError(f"The shape of '{name}' must be [rows] or [rows, length].")
    limit(f"The rows of '{name}'", shape[0], MAX_ROWS)
    limit(f"The length of '{name}'", math.prod(shape[1:]), json_values.MAX_LIST_ITEMS)
    limit(f"The size of '{name}'", len(values), json_values.MAX_CELLS)
    column = column_of(name, values, total)
    column = column.flatten() if arrays.is_list(column.type) else column
    if len(column) != math.prod(shape):
        raise DataError(f"'{name}' has {len(column):,} values, which do not fit its shape {shape}.")
    return column if len(column) == shape[0] else arrays.join_lists(column, np.arange(shape[0] + 1) * shape[1])


def _columns(tensors: list[Any], binary: memoryview) -> dict[str, pa.Array]:
    limit("The number of inputs", len(tensors), json_values.MAX_FIELDS)
    found, total = {}, Size()
    for tensor in (checked(each, _TENSOR, ["name", "shape", "datatype"], "An input") for each in tensors):
        name, datatype = tensor["name"][:100], tensor["datatype"]
        if datatype not in ("BYTES", *_BINARY):
            raise DataError(f"The datatype of '{name}' must be one of BYTES, {', '.join(_BINARY)}.")
        if (size := tensor.get("parameters", {}).get("binary_data_size")) is not None:
            if type(size) is not int or not 0 <= size <= len(binary):
                raise DataError(f"The binary_data_size of '{name}' does not fit the body.")
            tensor["data"], binary = _decoded(name, datatype, binary[:size]), binary[size:]
        found[tensor["name"]] = _column(name, tensor["shape"], tensor.get("data", []), total)
    return found


def infer(service: Service, export: ServedExport, name: str, body: Any, binary: memoryview) -> Json:
    """Answer a request to the model `name`. `body` is its parsed JSON, and `binary` is what follows that."""
    body = checked(body, {"id": str, "parameters": dict, "inputs": list, "outputs": list}, ["inputs"])
    asked = (checked(own, {"name": str, "parameters": dict}, ["name"], "An output") for own in body.get("outputs", ()))
    wanted = list(dict.fromkeys(own["name"] for own in asked)) or list(export.outputs)
    if unknown := [own for own in wanted if own not in export.outputs]:
        raise DataError(f"There is no output '{unknown[0]:.100}'. The outputs are: {', '.join(export.outputs)}.")
    given, features = _columns(body["inputs"], binary), service.features()
    if absent := [own for own in export.inputs if own not in given and not (features and given)]:
        raise DataError(f"The input '{absent[0]}' is missing.")
    rows = max(map(len, given.values()))
    if short := [own for own, column in given.items() if len(column) not in (1, rows)]:
        raise DataError(f"'{short[0]}' must have {rows:,} rows as others do, or one for all.")
    limit_repeats(given.values(), rows)
    for own, rule in export.spellings.lists.items() if features else ():  # a tensor has a list as one text
        column = features and features.rules.events.columns.find(own)
        if column and arrays.is_list(column.type) and own in given and given[own].type == pa.string():
            given[own] = cells.lists(given[own], rule.separator, None, rule.brackets)
    made = {own: given[own] for own in given if features and own in export.inputs and features.rules.made.find(own)}
    values = service.values(export, features, {own: given[own] for own in given.keys() - made.keys()}, False)
    outputs = export.score(values | made, rows, given, features.rules.decimal if features else None)
    found = [
        {"name": own, "datatype": _DATATYPES[export.outputs[own]], "shape": [rows], "data": plain(outputs[own])}
        for own in wanted
    ]
    answer = {"model_name": name, "model_version": str(export.number), "outputs": found}
    return answer | ({"id": body["id"]} if "id" in body else {})
