"""One export that is being served: it spells columns as its inputs, and has a worker score them."""

import socket
import subprocess
import sys
import threading
from collections.abc import Collection, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.formats.core import terminal
from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.errors import DataError, StoredError
from ctrmill.formats.core.metadata import documents
from ctrmill.formats.core.storage import files
from ctrmill.formats.core.storage.folders import WorkingCopy
from ctrmill.formats.features import cells, times
from ctrmill.formats.logs.decoding import typed
from ctrmill.formats.logs.decoding.json_values import MAX_CELLS, MAX_LIST_ITEMS, limit, refuse
from ctrmill.train.inference.export import spellings
from ctrmill.train.inference.export.origin import GRAPHS, Exports
from ctrmill.train.inference.export.spellings import SPELLINGS, ListSpelling, Spellings
from ctrmill.train.inference.serving.worker import FORGET, UNSEEN, packed

_TEXT_LISTS, _EXACT = pa.list_(pa.string()), (pa.int64(), pa.int32())
_WRONG_PLACE = {
    "onnx": "It is in the format onnx, which takes no raw values.",
    "retriever": "It is of a retrieval model. Give its folder with --retrieve.",
    "savedmodel": "It is of a click model. Give its folder as EXPORTS, and not with --retrieve.",
}


class Worker:
    """A process that holds an export. It ends when this object is dropped, or when this process ends in any way."""

    def __init__(self, module: str) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", module, str(theirs.fileno())]
            self.process = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, stdout=2)
        self._connection, self._lock = Connection(ours.detach()), threading.Lock()
        self._reaper = threading.Thread(target=self.process.wait, daemon=True)
        self._reaper.start()

    @property
    def is_alive(self) -> bool:
        return self._reaper.is_alive()

    def ask(self, request: object) -> Any:
        """Send a request, and give the answer. Raises `DataError` if it fails, and `OSError` if the worker has died."""
        with self._lock:
            try:
                self._connection.send(request)
                fault, answer = self._connection.recv()
            except (EOFError, OSError):
                self._reaper.join(5)
                raise OSError("The process that holds the export has died. It may have run out of memory.") from None
        if fault:
            raise DataError(fault)
        return answer


class ExportInWorker:
    """An export in a worker. Loading one warms it up, and raises `DataError` or `OSError` if it is damaged."""

    FORMAT, MODULE = "savedmodel", f"{__package__}.worker"
    inputs: Mapping[str, object]

    def __init__(self, exports: Exports, number: int, worker: Worker) -> None:
        self.origin, self.number, self.worker = exports.origin(number), number, worker
        if self.origin.format != self.FORMAT:
            raise StoredError(_WRONG_PLACE[self.origin.format])
        self.made_at: float = files.info(exports.at(number, GRAPHS[self.FORMAT])).mtime_ns / 1e9

    def unseen(self) -> dict[str, tuple[int, int]]:
        """For each field with a vocabulary: how many values it has had, and how many had no id of their own."""
        return {}


class ServedExport(ExportInWorker):
    def __init__(self, exports: Exports, number: int, worker: Worker) -> None:
        super().__init__(exports, number, worker)
        origin, path = self.origin, exports.at(number, SPELLINGS)
        self.is_old = not files.exists(path)
        self.spellings = Spellings() if self.is_old else documents.read_json(Spellings, path, spellings.LAYOUT)
        copy = WorkingCopy(exports.at(number))
        self.inputs: dict[str, tuple[str, int]]  # each column's type, and if it is a vector, its length
        self.outputs: dict[str, str]
        self.inputs, self.outputs = worker.ask(
            (str(copy.fetch()), origin.inputs, None if self.is_old else self.spellings)
        )
        self.score(dict.fromkeys(self.inputs, pa.nulls(2)), 2, (), None)
        worker.ask(FORGET)
        if self.is_old:
            terminal.log.warning(
                f"{copy} is of an earlier release, so lists are joined by '|', and unseen values are not counted. "
                "Export its run again."
            )

    def score(
        self, columns: Mapping[str, pa.Array], rows: int, sent: Collection[str], decimal: str | None
    ) -> dict[str, np.ndarray]:
        """Give each output for so many rows. A column has a value for each, or one for all.

        What is no number or vector is an error in a column that the caller has `sent`. In any other, such as a side
        table's, it counts as missing. `decimal` is the logs' --decimal.
        """
        given = {name: self._spelled(name, columns[name], name in sent, decimal) for name in self.inputs}
        lists = {name: own for name, own in given.items() if isinstance(own, pa.ListArray)}
        rules = {name: self.spellings.lists.get(name, ListSpelling()) for name in (*self.spellings.lists, *lists)}
        joined = given | {name: _joined(own, rules[name]) for name, own in lists.items()}
        splits = False  # whether an item holds its list's separator
        for name, rule in rules.items():
            if len(joined[name]) == 1:
                sizes = np.array([joined[name][0].as_py().count(rule.separator) + 1])
            else:
                sizes = np.asarray(pc.count_substring(joined[name], rule.separator)) + 1
            if name in lists and (sizes > np.maximum(lengths := typed.lengths(lists[name]), 1)).any():
                splits, sizes = True, sizes if self.is_old else lengths
            limit(f"The items of a list in '{name}'", sizes.max(), MAX_LIST_ITEMS)
            limit(f"The longest list in '{name}', times the number of lists", sizes.max() * len(sizes), MAX_CELLS)
        if splits and not self.is_old:
            given |= {name: cells.lists(given[name], own.separator, None, own.brackets) for name, own in rules.items()}
        outputs = self.worker.ask(given if splits and not self.is_old else packed(list(joined.values())))
        return {name: own if len(own) == rows else own.repeat(rows) for name, own in outputs.items()}

    def unseen(self) -> dict[str, tuple[int, int]]:
        with suppress(OSError):
            return dict(self.worker.ask(UNSEEN))
        return {}

    def _spelled(self, name: str, column: pa.Array, is_sent: bool, decimal: str | None) -> Any:
        (kind, length), is_list = self.inputs[name], arrays.is_list(column.type)
        takes_list = length or name in self.spellings.lists or (self.is_old and kind == "string")
        if not typed.is_plain(column.type) or (is_list and not takes_list):
            raise DataError(f"'{name}' must be a single value{' or a list of them' if takes_list else ''}.")
        if length:
            items, offsets = arrays.split_lists(cells.vectors(column, decimal))
            sizes, rule = np.diff(offsets), f"must be a vector of {length} numbers"
            found = np.zeros((len(column), length), np.float32)
            found[sizes == length] = np.asarray(items)[np.repeat(sizes == length, sizes)].reshape(-1, length)
            bad = ((sizes != 0) & (sizes != length)) | np.isinf(found).any(1)
            refuse(name, column, bad & is_sent, rule)
            found[bad] = 0
            return found
        if name in self.spellings.times and pa.types.is_temporal(column.type):
            format, coded = times.TimeFormat(*self.spellings.times[name]), column.dictionary_encode()
            instants = format.parse(coded.dictionary).tolist()
            texts = (format.spell(each) if each > times.UNREADABLE else "" for each in instants)
            column = pa.array(texts, pa.string()).take(coded.indices)
        if is_list:
            if column.type == _TEXT_LISTS and not (column.null_count or column.values.null_count):
                return column
            items, offsets = arrays.split_lists(column)
            return arrays.join_lists(cells.text(items), offsets)
        if kind == "string":
            return cells.text(column)
        if column.type in _EXACT:
            return np.asarray(column.to_numpy(zero_copy_only=False), np.float64)
        numbers = cells.numbers(column, decimal)
        refuse(name, column, np.isinf(numbers) & is_sent, "must be a number")
        return np.where(np.isinf(numbers), np.nan, numbers)


def _joined(lists: pa.ListArray, rule: ListSpelling) -> pa.Array:
    text = pc.binary_join(lists, pa.scalar(rule.separator, pa.string()))
    return pc.binary_join_element_wise("[", text, "]", "") if rule.brackets else text
