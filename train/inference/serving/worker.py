"""The process that holds one export. It answers on the socket that its argument names, until that is closed."""

import gc
import os
import signal
import sys
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa

from ctrmill.formats.core.columns.arrays import string_content, string_offsets
from ctrmill.train.engine import runtime
from ctrmill.train.inference.export.spellings import Spellings

UNSEEN, FORGET = "unseen", "forget"  # the requests for the counts of values, and to set them to 0

Packed = tuple[bytes, bytes, bytes]  # the texts; the columns' sizes and the texts' offsets; the numbers
Arrays = dict[str, np.ndarray]
Columns = Mapping[str, pa.Array | np.ndarray]  # by the logs' names


def _step_back() -> None:
    """Let the export that is being served go first. On Linux a thread has its own priority, which new ones inherit."""
    if sys.platform == "linux":
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), min(os.nice(0) + 10, 19))


def packed(columns: Sequence[pa.Array | np.ndarray]) -> Packed:
    """Put an export's inputs into three strings. Passing each input as a tensor would cost more than its values do."""
    texts = pa.concat_arrays([own for own in columns if isinstance(own, pa.Array)] or [pa.array([], pa.string())])
    numbers = np.concatenate([np.zeros(0), *(own.ravel() for own in columns if isinstance(own, np.ndarray))])
    sizes = [len(own) if isinstance(own, pa.Array) else own.size for own in columns]
    places = np.concatenate([np.array(sizes, np.int32), string_offsets(texts)])
    return string_content(texts).to_pybytes(), places.tobytes(), numbers.tobytes()


def _unpacked(specs: Sequence[Any], content: Any, places: Any, numbers: Any) -> list[Any]:
    """Undo `packed`, in a graph."""
    import tensorflow as tf

    sizes, offsets = tf.split(tf.io.decode_raw(places, tf.int32), [len(specs), -1])
    wholes = tf.strings.substr(content, offsets[:-1], offsets[1:] - offsets[:-1]), tf.io.decode_raw(numbers, tf.float64)
    found: dict[int, Any] = {}
    for is_text, whole in zip((True, False), wholes, strict=True):
        if own := [at for at, spec in enumerate(specs) if (spec.dtype == tf.string) == is_text]:
            found |= zip(own, tf.split(whole, tf.gather(sizes, own), num=len(own)), strict=True)
    return [tf.cast(tf.reshape(found[at], [-1, *own.shape[1:]]), own.dtype) for at, own in enumerate(specs)]


class LoadedExport:
    def __init__(self, folder: str, names: Mapping[str, str], spellings: Spellings | None) -> None:
        import tensorflow as tf

        self.root, self.names, self.spellings = tf.saved_model.load(folder), names, spellings or Spellings()
        signature = self.root.signatures["serving_default"]
        self.specs = [signature.structured_input_signature[1][name] for name in names.values()]
        self.outputs = {name: own.dtype.name for name, own in signature.structured_outputs.items()}
        self.values, self.unseen, self._ids = Counter[str](), Counter[str](), dict[str, Any]()

        def score(*parts: Any) -> tuple[Any, Any]:
            given = _unpacked(self.specs, *parts)
            if not spellings:
                return signature(**dict(zip(names.values(), given, strict=True))), {}
            encoded, good = self.root._encode(*given)
            found = self.root._score(encoded).items()
            outputs = {name: tf.where(good, own, "" if own.dtype == tf.string else np.nan) for name, own in found}
            return outputs, {name: encoded[name] for name in spellings.encoded}

        self.function = tf.function(score, autograph=False).get_concrete_function(*[tf.TensorSpec([], tf.string)] * 3)
        for rows in (1, 64, 64):
            blanks = (
                pa.repeat("", rows) if own.dtype == tf.string else np.zeros([rows, *own.shape[1:]])
                for own in self.specs
            )
            self.score(packed(list(blanks)))

    def description(self) -> tuple[dict[str, tuple[str, int]], dict[str, str]]:
        """Each input column's type, and if it is a vector, its length; and each output's type."""
        specs = zip(self.names, self.specs, strict=True)
        inputs = {name: (spec.dtype.name, spec.shape[1] if len(spec.shape) > 1 else 0) for name, spec in specs}
        return inputs, self.outputs

    def score(self, given: Packed | Columns) -> Arrays:
        import tensorflow as tf

        if isinstance(given, tuple):
            outputs, self._ids = self.function(*map(tf.constant, given))
        else:
            outputs = self.root.signatures["serving_examples"](examples=tf.constant(_examples(given)))
        return {name: tensor.numpy() for name, tensor in outputs.items()}

    def count(self) -> None:
        """Count the values that the last rows had, and the unseen ones."""
        while self._ids:
            array, tensor = self._ids.popitem()
            fields = self.spellings.encoded[array]
            for name, ids in zip(fields, tensor.numpy().reshape(-1, len(fields)).T, strict=True):
                if name in self.spellings.reserved:
                    missing, rare = self.spellings.reserved[name]
                    self.values[name] += int(((ids >= 0) & ((ids != missing) | (missing == rare))).sum())
                    self.unseen[name] += int((ids == rare).sum())

    def answer(self, request: Any) -> object:
        if request == FORGET:
            self.values, self.unseen = Counter(), Counter()
        if request in (FORGET, UNSEEN):
            return {name: (self.values[name], self.unseen[name]) for name in self.spellings.reserved}
        return self.score(request)


def _examples(columns: Columns) -> list[bytes]:
    """Spell the rows as Examples. That is slow, but only so can an item of a list hold its separator."""
    import tensorflow as tf

    parts: dict[bool, list[list[bytes]]] = {True: [], False: []}  # by whether they are shared
    for name, column in columns.items():
        parts[len(column) == 1].append(own := [])
        for value in column.tolist():
            feature = (example := tf.train.Example()).features.feature[name]
            if isinstance(column, np.ndarray) and column.ndim > 1:
                feature.float_list.value.extend(value)
            else:
                feature.bytes_list.value.extend(
                    str(each).encode() for each in (value if isinstance(value, list) else [value])
                )
            own.append(example.SerializeToString())
    shared = b"".join(own[0] for own in parts[True])  # Examples that are joined end to end are one
    return [shared + b"".join(row) for row in zip(*parts[False], strict=True)] or [shared]


def _answer(server: Connection, work: Callable[[], object]) -> None:
    found: tuple[str | None, object]
    try:
        found = None, work()
    except Exception as error:  # a damaged export may raise anything
        found = f"{type(error).__name__}: {getattr(error, 'message', error)!s:.500}", None
    server.send(found)


def work(load: Callable[..., Any], needs_tensorflow: Callable[..., bool] = lambda *_: True) -> NoReturn:
    """Be a worker. The first request that can be met is the arguments of `load`, whose result answers all others."""
    for number in (signal.SIGINT, signal.SIGTERM):  # they reach the server too, which still has requests to finish
        signal.signal(number, signal.SIG_IGN)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    server, loaded = Connection(int(sys.argv[1])), []

    def start(request: tuple[Any, ...]) -> object:
        with ThreadPoolExecutor(1, initializer=_step_back) as behind:
            if needs_tensorflow(*request):
                behind.submit(runtime.start).result()
                import tensorflow as tf

                tf.zeros(2) + 1  # which starts its threads, at the usual priority
            loaded.append(behind.submit(load, *request).result())
        gc.freeze()
        return loaded[0].description()

    with suppress(EOFError, OSError):
        while not loaded:
            _answer(server, partial(start, server.recv()))
        while True:
            _answer(server, partial(loaded[0].answer, server.recv()))
            loaded[0].count()  # once the answer is on its way
    os._exit(0)


if __name__ == "__main__":
    work(LoadedExport)
