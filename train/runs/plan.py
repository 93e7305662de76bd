"""Resolves a request to train into a plan: its data, its settings, and any run that it resumes or starts from."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.core.metadata import documents
from ctrmill.formats.core.storage.folders import WorkingCopy
from ctrmill.formats.store.versions import Version
from ctrmill.train.data import parts
from ctrmill.train.data.fields import Fields
from ctrmill.train.data.order import DEFAULT_STREAMS
from ctrmill.train.models import registry
from ctrmill.train.runs.checkpoints import settings_of
from ctrmill.train.runs.inheritance import Inheritance
from ctrmill.train.runs.request import TrainRequest, window
from ctrmill.train.runs.run import Data, Run, RunRecord
from ctrmill.train.runs.sample import with_knots, with_weighted_rates
from ctrmill.train.settings import FREE_ON_RESUME, Settings

DEFAULT_MODEL = "auto"
_OWN = "trainable", "part_count", "streams", "scoring_precision"  # settings that a warm start does not inherit


@dataclass(frozen=True)
class TrainPlan:
    run: Run  # not yet on disk, unless it has a checkpoint
    settings: Settings
    versions: list[Version]  # the newest last


def _suggested(request: TrainRequest, given: dict[str, Any]) -> dict[str, Any]:
    """The settings that an architecture takes from its data. A warm start, or --vectors, decides the widths."""
    kind, older = registry.ARCHITECTURES.get(str(given.get("architecture"))), request.warm_start
    if not (kind and request.versions):
        return {}
    rows, held_out = (sum(each.manifest.splits[name].rows for each in request.versions) for name in ("train", "valid"))
    older = older if older and older.architecture == given["architecture"] else None
    own = {log.digest for version in request.versions for log in version.manifest.inputs}
    earlier = sum(log.rows for log in (older.record.seen if older else ()) if not (log.carried or log.digest in own))
    found = kind.suggested(Fields.of(request.versions[-1].manifest), rows, held_out > 0, earlier)
    for run in request.vectors.values() if found else ():
        found["embedding_dim"] = run.record.settings["embedding_dim"]
    if older:
        found |= {key: older.record.settings[key] for key in ("embedding_dim", "hidden_units") if key in found}
    return found


def choose_settings(request: TrainRequest, resumed: Run | None, hosts: int = 1) -> Settings:
    """The request's changes, over the settings of its --model, or else of the run that it resumes or starts from."""
    model = request.model
    if model is None and resumed:
        values = asdict(settings_of(resumed))
    elif model is None and request.warm_start:
        values = {key: value for key, value in asdict(settings_of(request.warm_start)).items() if key not in _OWN}
    elif model in registry.ARCHITECTURES and model not in registry.BUILT_IN:
        values = {"architecture": model}
    else:
        values = documents.read_toml(
            model or DEFAULT_MODEL, "train.models", "For a model of your own, add its --plugin."
        )
        values = _suggested(request, values | request.overrides) | values
    settings = registry.check_settings(values, request.overrides, source=f"Settings of {model or 'the model'}")
    usual = -(-DEFAULT_STREAMS // hosts) * hosts if settings.shuffle else 1
    return replace(settings, streams=settings.streams or (resumed and resumed.record.settings.get("streams")) or usual)


def _require_same(run: Run, settings: Settings, data: tuple[Data, ...]) -> None:
    before, after = ([each.id for each in versions] for versions in (run.record.data, data))
    if before != after:
        raise DataError(
            f"{run.folder} was training on version {', '.join(before)}, and cannot resume on {', '.join(after)}. "
            "Name the same data, or use --warm-start with a new --out."
        )
    old = asdict(settings_of(run))
    free = FREE_ON_RESUME - ({"epochs"} if settings.decay != "none" else set())
    changed = [
        f"{key} was {old.get(key)}, not {value}"
        for key, value in asdict(settings).items()
        if key not in free and old.get(key) != value
    ]
    if changed:
        raise UsageError(
            f"{run.folder} cannot resume with other settings: {'; '.join(changed)}. "
            "Leave them out, or use --warm-start with a new --out."
        )


def _fields(versions: Sequence[Version], dropped: set[str], older: Run | None, settings: Settings) -> Fields:
    """Describe the data for the model. A warm start keeps the older run's sizes of fields, scales and knots."""
    fields = with_weighted_rates(Fields.of(versions[-1].manifest, dropped), parts.of_split(versions, "train"))
    before = older.record.fields if older else fields
    sizes = {name: before.first_sizes.get(name) or fields.num_ids(name) for name in fields.categorical}
    scales = {
        name: (mean, spread)
        for own in (fields, before)
        for name, mean, spread in zip(own.targets, own.target_means, own.target_spreads, strict=True)
    }
    means, spreads = (tuple(scales[name][at] for name in fields.targets) for at in (0, 1))
    inheritance = Inheritance(older, versions[-1]) if older else None
    fields = replace(
        fields,
        first_sizes=sizes,
        target_means=means,
        target_spreads=spreads,
        rescaled=inheritance.rescaled if inheritance else {},
    )
    if not (count := getattr(settings, "number_knots", None)):
        return fields
    kept = {name: own for name, own in before.knots.items() if inheritance and name in inheritance.kept}
    return with_knots(
        fields, parts.of_split(versions, "train"), count, {k: v for k, v in kept.items() if len(v) <= count}
    )


def plan(request: TrainRequest, folder: WorkingCopy, hosts: int = 1) -> TrainPlan:
    versions = window(request.versions)
    data = tuple(Data(version.manifest.id, version.path) for version in versions)
    resumed = request.resumed(folder)
    settings = choose_settings(request, resumed, hosts)
    plugin = registry.plugin_of(settings.architecture)
    if resumed and resumed.record.last:
        _require_same(resumed, settings, data)
        record = replace(resumed.record, settings=asdict(settings), plugin=plugin, data=data)
        return TrainPlan(Run(folder, record), settings, versions)

    if request.resume:
        terminal.log.info("%s has no checkpoint yet, so training starts from the beginning.", request.out)
    dropped = set(request.drop) | set(resumed.record.fields.dropped if resumed else ())
    older = request.warm_start or (
        Run.open(resumed.record.warm_start) if resumed and resumed.record.warm_start else None
    )
    if older:
        dropped |= set(older.record.fields.dropped)
    record = RunRecord.new(asdict(settings), _fields(versions, dropped, older, settings), versions, older)
    return TrainPlan(Run(folder, replace(record, plugin=plugin)), settings, versions)
