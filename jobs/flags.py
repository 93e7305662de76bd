"""How a public function doubles as a command.

A parameter annotated with a `Flag` is offered on the command line: as an option if it is keyword-only, and as an
argument otherwise. Any other parameter is for Python callers alone. So a command and its function cannot drift apart.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

Location = str | os.PathLike[str]
Locations = Location | Sequence[Location]


@dataclass(frozen=True)
class Flag:
    help: str
    metavar: str | None = None
    shell: Any = None  # the type that the command line takes, where Python callers may pass more


def each(locations: Locations | None) -> list[str]:
    """One location, several or none, as a list."""
    if isinstance(locations, str | os.PathLike):
        return [os.fspath(locations)]
    return [os.fspath(location) for location in locations or ()]


Dataset = Annotated[Location, Flag("A version's folder, STORE@tag, STORE@id-prefix, or STORE for its latest.")]
RunFolder = Annotated[Location, Flag("A run's folder, as `fit` wrote it.")]
Seed = Annotated[int, Flag("The seed of everything random.", "S")]
Towers = Annotated[int | None, Flag("How many towers. By default one for each GPU, or one on the CPU.", "N")]
