"""Lists the kinds of task, and finds the kind of a model's task or of stored figures."""

from collections.abc import Sequence
from dataclasses import replace

from ctrmill.formats.core.errors import UsageError
from ctrmill.train.data.fields import Fields
from ctrmill.train.tasks.classes import Classes
from ctrmill.train.tasks.figures import Figures, Metric
from ctrmill.train.tasks.kind import Kind
from ctrmill.train.tasks.label import Label
from ctrmill.train.tasks.measures import Measures
from ctrmill.train.tasks.next_item import NextItem
from ctrmill.train.tasks.ranked import RANKED
from ctrmill.train.tasks.target import Target
from ctrmill.train.tasks.task import Task

KINDS: tuple[type[Kind], ...] = (Label, Target, Classes)
MEASURED: tuple[type[Measures], ...] = (*RANKED.values(), NextItem, *KINDS)

RANKING_METRICS = {metric.key: metric for kind in MEASURED for metric in kind.metrics if metric.sign}


def predictable(fields: Fields) -> tuple[str, ...]:
    """The names of all the data's columns that a task can predict."""
    return tuple(name for kind in KINDS for name in kind.columns(fields))


def choices(fields: Fields) -> str:
    """List those names by kind, in sentences for an error."""
    return " ".join(
        f"The {kind.plural} are: {', '.join(kind.columns(fields))}." for kind in KINDS if kind.columns(fields)
    )


def bind(tasks: Sequence[Task], fields: Fields) -> list[Kind]:
    """Tie each task to the data, and to its columns of the logits. Raises `UsageError` if the data cannot serve it."""
    names, found = [task.name for task in tasks], list[Kind]()
    if len(set(names)) < len(names):
        raise UsageError(f"Each task of a model needs a name of its own, not {names}.")
    for task in tasks:
        kind = next((kind for kind in KINDS if len(task.labels) == 1 and task.labels[0] in kind.columns(fields)), Label)
        if strays := {*task.labels} - {*kind.columns(fields)} or {task.given} - {*fields.labels, None}:
            raise UsageError(f"Task '{task.name}' names the label '{strays.pop()}'. {choices(fields)}")
        if task.loss and task.labels[0] not in fields.targets:
            raise UsageError(f"Task '{task.name}' is of a {kind.noun}, so its loss cannot be {task.loss}.")
        kind = RANKED.get(kind, kind) if fields.schema.group else kind
        found.append(kind(task, fields, sum(each.width for each in found)))
    return found


def regrouped(kind: Kind, group: str | None) -> Kind:
    """The same task, as if its data had this `group`, or none."""
    if kind.fields.schema.group == group:
        return kind
    return bind([kind.task], replace(kind.fields, schema=replace(kind.fields.schema, group=group)))[0]


def kind_of(figures: Figures) -> type[Measures]:
    """The kind of task that these figures measure. Those stored by 0.2.0 name none, and are told by their metrics."""
    older = Label if figures[Target.metrics[0].key] is None else Target
    return next((kind for kind in MEASURED if kind.name == figures.get("kind")), older)


def monitored(figures: Figures, monitor: str = "") -> Metric | None:
    """The metric that picks the best model: `monitor` if it is defined here, or else the kind's first that is."""
    defined = [metric for metric in kind_of(figures).metrics if metric.sign and figures[metric.key] is not None]
    return min(defined, key=lambda metric: metric.key != monitor, default=None)
