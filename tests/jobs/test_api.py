"""The public API and the flags. A line of api.txt may gain parameters, and lines may be added; nothing may go."""

import dataclasses
import inspect
from importlib import metadata
from pathlib import Path
from typing import get_args

import typer

import ctrmill
from ctrmill.jobs import cli, reading

PINNED = Path(__file__).parents[1] / "api.txt"


def python_lines():
    yield f"**flags are {', '.join(reading.Flags.__annotations__)}"
    for name in ctrmill.__all__:
        function = getattr(ctrmill, name)
        if inspect.isclass(function):
            yield f"class {name}({function.__base__.__name__}), exit code {function.exit_code}"
            continue
        signature = inspect.signature(function)
        bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
        yield f"{name}{inspect.Signature(bare)}"
        if not isinstance(signature.return_annotation, str) and name != "register":
            returned = signature.return_annotation
            for kind in filter(dataclasses.is_dataclass, get_args(returned) or [returned]):
                yield f"{name} gives {', '.join(field.name for field in dataclasses.fields(kind))}"


def shell_lines():
    for prefix, commands in (("ctrmill", cli.COMMANDS), ("ctrmill versions", cli.VERSION_COMMANDS)):
        for name, command in typer.main.get_command(cli._group(commands, (), lambda: None)).commands.items():
            yield " ".join(
                [prefix, name, *(word for each in command.params for word in each.opts + each.secondary_opts)]
            )


def test_signatures_results_and_flags_are_the_pinned_ones():
    assert [*python_lines(), *shell_lines()] == PINNED.read_text().splitlines()


def test_the_version_and_every_summary_are_shown_whole(cli):
    assert cli("--version").out == f"ctrmill {metadata.version('ctrmill')}\n"
    for group in ((), ("versions",)):
        listed = cli(*group, "-h").out.partition("Commands:")[2]
        assert listed.count("\n") > 5
        assert "..." not in listed
