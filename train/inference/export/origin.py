"""Lists and rolls back a model's numbered exports, and reads each one's ctrmill.json. It loads no TensorFlow."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.metadata import documents
from ctrmill.formats.core.metadata.documents import Document
from ctrmill.formats.core.storage import files
from ctrmill.formats.core.storage.folders import WorkingCopy
from ctrmill.formats.core.storage.publisher import new_folder
from ctrmill.train.runs.run import RECORD, Run
from ctrmill.train.tasks.figures import Figures

Format = Literal["savedmodel", "onnx"]
StoredFormat = Literal[Format, "retriever"]
Quantize = Literal["int8", "float16"]

LAYOUT = 3
# On an object store, each is written last, to mark an export whole.
GRAPHS = {"savedmodel": "saved_model.pb", "onnx": "model.onnx", "retriever": RECORD}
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
    before: dict[str, Figures]  # by task, on held-out rows, if there are any
    after: dict[str, Figures]


@dataclass(frozen=True, kw_only=True)
class Origin(Document):
    """Where an export came from, and what it takes."""

    layout: int = LAYOUT
    run: str
    step: int
    datasets: tuple[str, ...]
    inputs: dict[str, str]  # each column's input in the raw signature; in ONNX, the input that holds each field
    checked: Checked
    format: StoredFormat = "savedmodel"
    quantized: Quantized | None = None
    bytes: int | None = None
    withdraws: str | None = None  # in a copy that `rollback` made: the run that it took the place of,
    previous: int | None = None  # and the export that another rollback goes to, or 0

    @staticmethod
    def write(
        folder: str,
        run: Run,
        format: StoredFormat,
        inputs: dict[str, str],
        checked: Checked,
        quantized: Quantized | None = None,
    ) -> "Origin":
        """Describe the export of `run` whose other files are all in a local `folder`, and write that there too."""
        origin = Origin(
            run=run.name,
            step=run.best.state.step,
            datasets=tuple(data.id for data in run.record.data),
            inputs=inputs,
            checked=checked,
            format=format,
            quantized=quantized,
            bytes=sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file()),
        )
        documents.write_json(files.join(folder, ORIGIN), origin)
        return origin


@dataclass(frozen=True)
class Exports:
    """A folder of numbered exports. A server loads the highest number."""

    path: str

    def at(self, number: int, *names: str) -> str:
        return files.join(self.path, str(number), *names)

    def taken(self) -> list[int]:
        names = (entry.base_name for entry in files.children(self.path))
        return sorted(int(name) for name in names if re.fullmatch("[0-9]+", name))

    def numbers(self) -> list[int]:
        """List the exports that are whole. On an object store, a killed job may have left one that is not."""
        return [each for each in self.taken() if any(files.exists(self.at(each, name)) for name in GRAPHS.values())]

    def next_number(self) -> int:
        """Give the number for a new export. Raises `UsageError` if the folder cannot hold exports."""
        path = self.path
        if not files.is_uri(path) and (magic := re.search(r"[*?\[\\]", path)):
            raise UsageError(
                f"TensorFlow takes '{magic[0]}' for a pattern, and loads no model from {path}. Choose another."
            )
        if files.info(path).is_file or any(files.exists(files.join(path, name)) for name in GRAPHS.values()):
            raise UsageError(f"{path} cannot hold numbered versions. Give the folder above them, or a new one.")
        files.check_writable(path)
        return max(self.taken(), default=0) + 1

    def require_format(self, format: StoredFormat) -> None:
        """Raise `UsageError` if the folder holds exports of another format, which its server could not load."""
        if (numbers := self.numbers()) and not files.exists(self.at(numbers[-1], GRAPHS[format])):
            raise UsageError(f"{self.path} holds exports in another format than {format}. Choose another folder.")

    def next_folder(self, format: StoredFormat) -> str:
        """Give the folder for a new export. Raises `UsageError` if one of this format cannot go here."""
        folder = self.at(self.next_number())
        self.require_format(format)
        files.warn_of_leftovers(folder)
        return folder

    def origin(self, number: int) -> Origin:
        return documents.read_json(Origin, self.at(number, ORIGIN), LAYOUT)

    def history(self) -> list[int]:
        """List the export that is being served, and then those that one rollback after another would serve."""
        numbers, found = self.numbers(), []
        while numbers:
            found.append(numbers.pop())
            if (previous := self.origin(found[-1]).previous) is not None:
                numbers = [number for number in numbers if number <= previous]
        return found

    def withdrawn(self) -> set[str]:
        """Give the names of the runs that were rolled back."""
        return {run for number in self.numbers() if (run := self.origin(number).withdraws)}

    def roll_back(self) -> tuple[int, int, int]:
        """Copies the previous export to the next number. Gives that number, the previous one and the withdrawn one."""
        number, history = self.next_number(), self.history()
        if not history:
            raise UsageError(f"{self.path} holds no exports. Give the folder above the numbered ones.")
        if len(history) < 2:
            raise UsageError(f"{self.path} has no earlier export to go back to. Export an older run to it instead.")
        withdrawn, restored, previous, *_ = *history, 0
        origin = replace(self.origin(restored), layout=LAYOUT, withdraws=self.origin(withdrawn).run, previous=previous)
        with files.writing(self.path), new_folder(self.at(number), last=GRAPHS[origin.format]) as staged:
            source = WorkingCopy(self.at(restored))
            for path in source.fetch().rglob("*"):
                copy = Path(staged, path.relative_to(source.path))
                copy.mkdir(parents=True, exist_ok=True) if path.is_dir() else files.copy(str(path), str(copy))
            documents.write_json(files.join(staged, ORIGIN), origin)
        return number, restored, withdrawn

    def remove(self, number: int) -> None:
        """Delete an export. Its graph goes first, so that what a kill leaves is never taken for a whole one."""
        WorkingCopy(self.path).remove(*(f"{number}/{name}" for name in GRAPHS.values()), str(number))
