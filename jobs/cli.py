"""The `ctrmill` command. It builds a subcommand from each public function, and prints its result or its error."""

import atexit
import dataclasses
import gc
import inspect
import json
import logging
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from rich.console import Console
from typer.core import TyperArgument, TyperCommand, TyperGroup

import ctrmill
from ctrmill.etl.engines.installed import is_submitted
from ctrmill.formats.core import terminal
from ctrmill.formats.core.compute import startup
from ctrmill.formats.core.errors import CtrmillError, GateError, UsageError, explain
from ctrmill.jobs import flags
from ctrmill.jobs.flags import Flag, Location, Locations

# The commands by the job that they do, as `--help` and the reference list them.
GROUPS = {
    "Get started": ("demo", "run", "synth"),
    "Prepare data": ("init", "enrich", "prepare", "versions", "head", "convert"),
    "Train": ("fit", "tune", "runs"),
    "Measure and improve": ("evaluate", "compare", "rank", "slim"),
    "Use a model": ("predict", "recommend", "export", "serve", "embeddings", "similar"),
    "Retrain every night": ("daily", "status", "rollback"),
}
# A command's name, and its function's name in `ctrmill`.
COMMANDS = {name: name for names in GROUPS.values() for name in names if name != "versions"}
VERSION_COMMANDS = {
    "list": "list_versions",
    "show": "show_version",
    "diff": "diff_versions",
    "verify": "verify_version",
    "tag": "tag_version",
    "gc": "gc_versions",
}
_USUAL_GUESSES = {"train": "fit", "score": "predict"}
_SHELL_TYPES: dict[Any, Any] = {
    Location: str,
    Location | None: str | None,
    Locations: list[str],
    Locations | None: list[str] | None,
    Sequence[str]: list[str],
}
_COMMON = {
    "as_json": typer.Option("--json", help="Print the result, or the error, with the warnings as one JSON object."),
    "verbose": typer.Option("--verbose", help="Show Spark's and TensorFlow's own logs."),
}


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        terminal.stderr.print(terminal.plain(prefix + record.getMessage()), soft_wrap=True)


class _Command(TyperCommand):
    """A subcommand whose help names arguments as the docs do, without Typer's braces and Python types."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = (each for each in self.params if isinstance(each, TyperArgument))
        return [*(str(each.metavar) if each.required else f"[{each.metavar}]" for each in arguments), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        arguments = [(each.metavar, each.help) for each in self.params if isinstance(each, TyperArgument)]
        options = [each.get_help_record(ctx) for each in self.get_params(ctx) if not isinstance(each, TyperArgument)]
        for title, rows in (("Arguments", arguments), ("Options", options)):
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


class _Groups(TyperGroup):
    """The top command, whose help lists the subcommands under the headings of `GROUPS`."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] in _USUAL_GUESSES:
            ctx.fail(f"No such command '{args[0]}'. Did you mean '{_USUAL_GUESSES[args[0]]}'?")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        with formatter.section("Commands"):
            for job, names in GROUPS.items():
                with formatter.section(job):
                    formatter.write_dl([(name.ljust(width), self.commands[name].short_help) for name in names])


def _choices(kind: Any) -> str | None:
    """Spell the values of a `Literal`, or of an optional one, as `a|b`."""
    literals = (each for each in (kind, *get_args(kind)) if get_origin(each) is Literal)
    return "|".join(value for each in literals for value in get_args(each)) or None


def _shell_parameter(parameter: inspect.Parameter) -> inspect.Parameter:
    kind, flag = get_args(parameter.annotation)
    assert isinstance(flag, Flag)
    shell = flag.shell or _SHELL_TYPES.get(kind, kind)
    if parameter.kind is not parameter.KEYWORD_ONLY:
        name = (flag.metavar or parameter.name.upper()).strip("[].") + ("..." if shell == list[str] else "")
        info = typer.Argument(help=flag.help, metavar=name, show_default=False)
    else:
        names = ["--" + parameter.name.rstrip("_").replace("_", "-")]
        shown = parameter.default not in (None, (), False)
        info = typer.Option(*([] if parameter.default is True else names), help=flag.help, show_default=shown)
        info.metavar = flag.metavar or (parameter.name.upper() if kind == Sequence[str] else _choices(kind))
    annotation = Annotated[shell, info]  # type: ignore[valid-type]
    default = parameter.empty if flag.required else parameter.default
    return parameter.replace(annotation=annotation, kind=parameter.KEYWORD_ONLY, default=default)


def _show(result: Any, as_json: bool, warnings: list[str]) -> None:
    if as_json:
        print(json.dumps(dataclasses.asdict(result) | {"warnings": warnings}, allow_nan=False))
    else:
        width = None if sys.stdout.isatty() else 1000  # a pipe gets lines that are not folded
        Console(markup=False, highlight=False, emoji=False, width=width).print(result)


def _exit_code(error: CtrmillError | OSError) -> int:
    return error.exit_code if isinstance(error, CtrmillError) else UsageError.exit_code


def _command(function: Callable[..., Any]) -> Callable[..., None]:
    """Wrap a public function for Typer, adding --json and --verbose. It must return a dataclass with `__rich__`."""

    def command(*, as_json: bool, verbose: bool, **arguments: Any) -> None:
        terminal.log.setLevel(logging.DEBUG if verbose else logging.INFO)
        given = {name: value for name, value in arguments.items() if value is not None}
        with terminal.collecting_warnings() as warnings:
            try:
                _show(function(**given), as_json, warnings)
            except GateError as failed:
                _show(failed.result, as_json, warnings)
                raise
            except (CtrmillError, OSError) as error:
                if as_json:
                    print(json.dumps({"error": explain(error), "exit_code": _exit_code(error), "warnings": warnings}))
                raise

    parameters = [
        _shell_parameter(each) for each in flags.parameters(function) if get_origin(each.annotation) is Annotated
    ]
    parameters += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=False, annotation=Annotated[bool, option])
        for name, option in _COMMON.items()
    ]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    command.__doc__ = function.__doc__
    return command


def _group(commands: dict[str, str], chosen: Sequence[str], top: Callable[..., None]) -> typer.Typer:
    """Build a group of commands. Only the `chosen` one is imported, unless help or an error has to list them all."""
    group = typer.Typer(
        cls=_Groups if commands is COMMANDS else None,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"max_content_width": 120, "help_option_names": ["-h", "--help"]},
    )
    group.callback()(top)
    for name in [name for name in chosen[:1] if name in commands] or commands:
        function = getattr(ctrmill, commands[name])
        group.command(name, cls=_Command, short_help=function.__doc__.partition("\n")[0])(_command(function))
    return group


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Unwind as after Ctrl-C, so that temporary files and leases are removed. A second SIGTERM kills at once."""

    def stop(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        sys.exit(128 + number)

    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def run_guarded(work: Callable[[], object]) -> None:
    """Do a program's `work`, with logs on stderr, and turn expected failures into a message and an exit code."""
    terminal.log.handlers = [_Handler()]
    terminal.log.propagate = False
    atexit.register(gc.freeze)  # or Python's last searches for garbage take a second or two, once TensorFlow is loaded
    try:
        with _exit_on_sigterm():
            work()
    except (CtrmillError, OSError) as error:
        terminal.stderr.print(terminal.plain(f"error: {explain(error)}"), style="red", soft_wrap=True)
        sys.exit(_exit_code(error))
    except MemoryError:
        terminal.stderr.print("error: Out of memory. Allow this job more, or give it less at once.", style="red")
        sys.exit(UsageError.exit_code)
    except KeyboardInterrupt:
        sys.exit(130)


def _version(wanted: bool) -> None:
    if wanted:
        print(f"ctrmill {metadata.version('ctrmill')}")
        raise typer.Exit


def _top(
    _: Annotated[bool, typer.Option("--version", help="Show ctrmill's version.", callback=_version)] = False,
) -> None:
    """From raw click logs to trained click-through models.

    Try `ctrmill demo` first. `ctrmill COMMAND --help` gives a command's flags.
    """


def application(arguments: Sequence[str] = ()) -> typer.Typer:
    """Build the commands that these arguments need, or with no arguments, all of them."""
    first = arguments[0] if arguments else None
    app = _group({} if first == "versions" else COMMANDS, arguments, _top)
    if first not in COMMANDS:
        summary = "List, show, compare, verify, tag and remove dataset versions."
        versions = _group(VERSION_COMMANDS, arguments[1:], lambda: None)
        app.add_typer(versions, name="versions", help=summary, short_help=summary)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:  # the process is ours
        arguments = sys.argv[1:]
        on_spark = any(word.startswith("--master") for word in arguments) or is_submitted()
        data_alone = arguments and arguments[0] in GROUPS["Prepare data"] and not on_spark
        (startup.for_data_alone if data_alone else startup.collect_garbage_seldom)()
    arguments = list(arguments)
    app = application(arguments)
    run_guarded(lambda: app(arguments, prog_name="ctrmill"))
