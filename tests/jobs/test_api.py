"""The public API and the flags. A line of api.txt may gain parameters, and lines may be added; nothing may go."""

import dataclasses
import inspect
import operator
from importlib import metadata
from pathlib import Path
from typing import get_args

import typer

import ctrmill
from ctrmill.jobs import cli, reading

PINNED = Path(__file__).parents[1] / "api.txt"


def bare(function):
    return inspect.Signature(
        [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    )


def python_lines():
    yield f"**flags are {', '.join(reading.Flags.__annotations__)}"
    for name in ctrmill.__all__:
        function = getattr(ctrmill, name)
        if inspect.isclass(function):
            yield f"class {name}({function.__base__.__name__}), exit code {function.exit_code}"
            continue
        signature = inspect.signature(function)
        yield f"{name}{bare(function)}"
        if not isinstance(signature.return_annotation, str) and name != "register":
            returned = signature.return_annotation
            for kind in filter(dataclasses.is_dataclass, get_args(returned) or [returned]):
                yield f"{name} gives {', '.join(field.name for field in dataclasses.fields(kind))}"


def model_lines():
    """What users' models are written against. Other members of these classes are not promised."""
    from ctrmill import models

    public = {
        "Features": "numbers __getitem__ embedding stacked concatenated sequence",
        "Fields": "names numeric categorical lists labels num_ids",
        "Model": "__init__ SETTINGS add_table call prior_logit",
        "ModelSettings": "embedding_dim init_range label require require_positive",
        "Task": "__init__",
        "Transformer": "__init__ call each_item",
        "register": "",
    }
    assert list(public) == models.__all__
    for name in (f"{owner}.{member}".strip(".") for owner in public for member in public[owner].split() or [""]):
        found = operator.attrgetter(name)(models)
        yield f"models.{name}{bare(found) if inspect.isfunction(found) else ''}"


def shell_lines():
    for prefix, commands in (("ctrmill", cli.COMMANDS), ("ctrmill versions", cli.VERSION_COMMANDS)):
        for name, command in typer.main.get_command(cli._group(commands, (), lambda: None)).commands.items():
            yield " ".join(
                [prefix, name, *(word for each in command.params for word in each.opts + each.secondary_opts)]
            )


def test_signatures_results_and_flags_are_the_pinned_ones():
    assert [*python_lines(), *shell_lines(), *model_lines()] == PINNED.read_text().splitlines()


def test_a_command_that_other_tools_have_is_told_ours(cli):
    assert "Did you mean 'fit'?" in cli("train", "store").err


def test_the_version_and_every_summary_are_shown_whole(cli):
    assert cli("--version").out == f"ctrmill {metadata.version('ctrmill')}\n"
    for group in ((), ("versions",)):
        listed = cli(*group, "-h").out.partition("Commands:")[2]
        assert listed.count("\n") > 5
        assert "..." not in listed
