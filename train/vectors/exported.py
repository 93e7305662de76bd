"""What `export` reports of vectors. Naming it loads no TensorFlow."""

from dataclasses import dataclass

from rich.text import Text

from ctrmill.formats.core import terminal


@dataclass(frozen=True)
class ExportedVectors:
    path: str
    words: int
    width: int
    files: tuple[str, ...]

    def __rich__(self) -> Text:
        return terminal.plain(f"Wrote {self.words:,} vectors of {self.width} to {self.path}: {', '.join(self.files)}.")
