"""Annotations that turn a public function's parameters into a command's flags.

A parameter annotated with a `Flag` is offered on the command line: as an option if it is keyword-only, and as an
argument otherwise. Any other parameter is for Python callers alone. So a command and its function cannot drift apart.
Flags that several commands share whole are a `TypedDict`, taken as `**flags: Unpack[...]`.
The function's result is a dataclass, which `--json` prints whole, and which is otherwise `Shown`.
"""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args, get_type_hints

from ctrmill.formats.core.metadata import documents
from ctrmill.formats.core.storage.files import Location as Location

Locations = Location | Sequence[Location]
Lines = Iterator[Any]


@dataclass(frozen=True)
class Flag:
    help: str
    metavar: str | None = None
    shell: Any = None  # the type that the command line takes, where Python callers may pass more
    required: bool = False  # on the command line, though Python callers may leave it out


class Shown:
    """Base of a command's result. The terminal gets its `lines`: plain text, tables, and other results."""

    def lines(self) -> Lines:
        raise NotImplementedError

    def __rich__(self) -> object:
        from rich.console import Group

        from ctrmill.formats.core.terminal import plain

        return Group(*(plain(each) if isinstance(each, str) else each for each in self.lines()))


def shared_with(callee: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Pick those of a command's `arguments` that `callee` takes under the same names, to pass them on."""
    return {each.name: arguments[each.name] for each in parameters(callee) if each.name in arguments}


def parameters(function: Callable[..., Any]) -> Iterator[inspect.Parameter]:
    """Yield a function's parameters, and in place of `**flags`, one for each flag, with the default None."""
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            for name, hint in get_type_hints(get_args(parameter.annotation)[0], include_extras=True).items():
                yield inspect.Parameter(name, parameter.KEYWORD_ONLY, default=None, annotation=hint)
        else:
            yield parameter


def preset(folder: str, default: str) -> Flag:
    """The flag for a TOML file or one of the presets of a package, such as "train.models"."""
    return Flag(
        f"A TOML file, or a preset: {', '.join(documents.presets(folder))}. By default, {default}.", "NAME|FILE"
    )


def each(locations: Locations | None) -> list[str]:
    """Turn one location, several or None into a list of strings."""
    if isinstance(locations, str | os.PathLike):
        return [os.fspath(locations)]
    return [os.fspath(location) for location in locations or ()]


Dataset = Annotated[Location, Flag("A version's folder, STORE@tag, STORE@id-prefix, or STORE for its latest.")]
Device = Annotated[
    Literal["auto", "cpu", "gpu"],
    Flag("Where to compute. With gpu, it is an error if TensorFlow can use none.", "auto|cpu|gpu"),
]
ResultsFile = Annotated[Location | None, Flag("The file to write. It ends in .csv or .parquet.", "FILE", required=True)]
OverwriteFile = Annotated[bool, Flag("Replace the file if it exists.")]
RunFolder = Annotated[Location, Flag("A run's folder, as `fit` wrote it.")]
Plugin = Annotated[
    Locations, Flag("A Python file or module that registers a model of your own. May be repeated.", "FILE|MODULE")
]
Seed = Annotated[int, Flag("The seed of everything random. By default 0.", "S")]
Towers = Annotated[int | None, Flag("How many towers. By default one for each GPU, or one on the CPU.", "N")]
