"""`ctrmill run`."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Annotated, Unpack

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.core.storage import files
from ctrmill.formats.core.storage.folders import WorkingCopy
from ctrmill.formats.features.recipe import Recipe, RecipeSource, load_recipe
from ctrmill.formats.logs.opening.log import Reading
from ctrmill.formats.store.versions import Version, open_version
from ctrmill.jobs import prepare as preparing
from ctrmill.jobs import reading
from ctrmill.jobs.commands import evaluate as evaluating
from ctrmill.jobs.commands import fit as fitting
from ctrmill.jobs.commands import init
from ctrmill.jobs.flags import (
    Device,
    Flag,
    Lines,
    Location,
    Locations,
    Plugin,
    Shown,
    Towers,
    each,
    preset,
    shared_with,
)
from ctrmill.jobs.starting import start
from ctrmill.train import report
from ctrmill.train.data.fields import Fields, Ranges
from ctrmill.train.report.findings import Split
from ctrmill.train.runs.request import TrainRequest
from ctrmill.train.runs.run import Run, claim
from ctrmill.train.settings import COVISIT, RETRIEVAL_MODELS, matching

DATA, RUN, RECIPE = "data", "run", "recipe.toml"
LEAST_ROWS, LEAST_OF_A_CLASS = 100, 10  # in all splits together, for the default model

RecipeName = Annotated[
    RecipeSource | None,
    replace(preset("formats.features", "criteo for Criteo's logs, and else a draft"), shell=str | None),
]


@dataclass(frozen=True)
class Ran(Shown):
    prepare: preparing.Prepared
    fit: fitting.Fitted
    evaluate: evaluating.Evaluated | None  # None where no labelled rows are held out
    report: str | None

    def lines(self) -> Lines:
        yield from (self.prepare, "", self.fit, "", self.evaluate or f"Report: {self.report}")


def run(
    logs: reading.Logs,
    *,
    out: Annotated[Location, Flag("A folder for the store (DIR/data) and the run (DIR/run).", "DIR")],
    valid: preparing.Valid = None,
    test: preparing.Test = None,
    split: preparing.Split = None,
    split_by: preparing.SplitBy = None,
    valid_from: preparing.ValidFrom = None,
    test_from: preparing.TestFrom = None,
    recipe: RecipeName = None,
    label: init.Label = (),
    target: init.Target = (),
    min_count: preparing.MinCount = None,
    max_values: preparing.MaxValues = None,
    format: preparing.PartFormat = None,
    parts: preparing.Parts = None,
    negative_rate: preparing.NegativeRate = None,
    max_rejected: preparing.MaxRejected = 0.001,
    model: fitting.Model = None,
    set: fitting.Set = (),
    towers: Towers = None,
    shard_tables: fitting.ShardTables = False,
    batch_size: fitting.BatchSize = None,
    epochs: fitting.Epochs = None,
    max_steps: fitting.MaxSteps = None,
    seed: fitting.FitSeed = None,
    by: evaluating.By = None,
    gauc: evaluating.Gauc = None,
    resume: fitting.Resume = False,
    overwrite: fitting.Overwrite = False,
    master: preparing.Master = None,
    device: Device = "auto",
    plugin: Plugin = (),
    **flags: Unpack[reading.Flags],
) -> Ran:
    """Prepare logs, train a model, evaluate it and draw DIR/run/report.html.

    With no --recipe, it drafts DIR/recipe.toml, as `init` does.
    For more control, use `prepare`, `fit` and `evaluate` one by one.
    """
    arguments = dict(locals())
    from ctrmill.jobs import drafting

    data, folder, drafted = (files.join(files.absolute(out), name) for name in (DATA, RUN, RECIPE))
    files.check_writable(folder)
    how = Reading(**flags)  # a bad flag is refused before TensorFlow loads
    request, copy = fitting.request_of(arguments, versions=(), out=folder), WorkingCopy(folder)
    with claim(copy) if copy.exists() else nullcontext():  # refuses other files, and a run that is being trained
        resumed = request.resumed(copy)
    retrieves = request.architecture in RETRIEVAL_MODELS
    if recipe is None and retrieves and not (label or target):
        recipe = "sequences"
    elif recipe is None:
        recipe = drafting.choose(logs, drafted, how, each(label), each(target))
    elif label or target:
        raise UsageError("--label and --target are for a draft. With --recipe, its `labels` say what to predict.")
    rules = load_recipe(recipe, min_count)
    if rules.sequences and (retrieves or rules.item):
        rules, split_by = rules.for_retrieval(), split_by or "time"
        evaluating.refuse_segments(by, gauc)
    schema = rules.schema
    if unknown := ({*each(by)} - {*schema.dense, *schema.sparse, *schema.lists} | {*each(gauc)}) - {*schema.keys}:
        raise UsageError(f"The recipe has no key '{unknown.pop()}'. Add that column to its `keys`.")
    _rehearse(request, resumed, rules, plugin)
    drafting.save(recipe, drafted)

    if split is None and valid is None and valid_from is None and (test is not None or test_from is not None):
        split = (0.9, 0.1, 0) if rules.outcomes or rules.item else None  # or nothing would stop it overfitting
    terminal.log.info(f"Preparing {data}.")
    arguments |= {"out": data, "split": split, "split_by": split_by, "recipe": recipe, "seed": seed or 0}
    prepared = preparing.prepare(**shared_with(preparing.prepare, arguments), **flags)
    version = open_version(prepared.path)
    if model is None and not resumed and (lack := _too_little(version)):
        drafting.discard(recipe, drafted)
        raise DataError(lack)
    terminal.log.info(f"Training {folder}.")
    fitted = fitting.fitted(replace(request, versions=[version]), ())
    labelled = rules.outcomes or rules.item
    if not (labelled and (prepared.rows["test"] or prepared.rows["valid"])):
        if labelled:
            terminal.log.warning("No rows are held out, so the model is not measured. Give --test, or another --split.")
        else:
            terminal.log.info(f"`ctrmill evaluate {folder} FILE` measures the vectors on word pairs or analogies.")
        return Ran(prepared, fitted, None, report.add(Run.open(folder)))
    if not prepared.rows["test"]:
        terminal.log.warning("The test split is empty, so the model is measured on the valid split, which picked it.")
    held_out: Split = "test" if prepared.rows["test"] else "valid"
    evaluated = evaluating.measure(Run.open(folder), None, held_out, by, gauc, towers, device=device)
    return Ran(prepared, fitted, evaluated, evaluated.report)


def _too_little(version: Version) -> str | None:
    """Say what the logs lack, if a model could be neither trained nor judged on them."""
    splits = {name: split for name, split in version.manifest.splits.items() if split.rows}
    if (rows := sum(split.rows for split in splits.values())) < LEAST_ROWS:
        return f"The logs have {rows} rows, too few to judge a model. Give {LEAST_ROWS} or more."
    for label in version.manifest.schema.labels[:1]:
        ones = {name: split.positives[0] for name, split in splits.items()}
        zeros = {name: split.labelled(0) - ones[name] for name, split in splits.items()}
        for kind, value, counts in (("positives", 1, ones), ("negatives", 0, zeros)):
            if sum(counts.values()) < LEAST_OF_A_CLASS or not all(counts.values()):
                where = ", ".join(f"{count} in {name}" for name, count in counts.items())
                return (
                    f"There are too few {kind} to judge a model: '{label}' is {value} in {sum(counts.values())} rows "
                    f"({where}). It takes {LEAST_OF_A_CLASS}, and some in each split. Check it, or give more logs."
                )
    return None


def _assumed_fields(recipe: Recipe) -> Fields:
    """Describe the data before it is read. How many ids there are, and how long a vector is, only the logs can tell."""
    schema = replace(recipe.schema, vectors=tuple((name, length or 1) for name, length in recipe.schema.vectors))
    ranges: dict[str, Ranges] = dict.fromkeys(schema.sparse + schema.lists, ((0, 1),))
    classes: dict[str, tuple[str, ...]] = dict.fromkeys(schema.classes, ("a", "b"))
    items = (recipe.item, *recipe.sequences.item_fields) if recipe.sequences and recipe.item else ()
    return Fields(schema=schema, ids=1, ranges=ranges, shares=recipe.shares, classes=classes, item_fields=items)


def _rehearse(request: TrainRequest, resumed: Run | None, recipe: Recipe, plugin: Locations) -> None:
    """Build the model, without its tables, so that what `fit` would refuse is refused before the logs are read."""
    if request.architecture == COVISIT:
        from ctrmill.train.data.events import require_events
        from ctrmill.train.retrieval.counting import settings_for

        settings_for(request)
        require_events(_assumed_fields(recipe), COVISIT)
        return
    start(plugin)
    from ctrmill.train.devices.hosts import in_cluster
    from ctrmill.train.devices.towers import Towers
    from ctrmill.train.models import registry
    from ctrmill.train.runs import plan

    if in_cluster():
        raise UsageError("TF_CONFIG is set, but `run` uses one host. Unset it, or `prepare` once and `fit` on each.")
    Towers(request.towers, request.device)
    model = registry.build(plan.choose_settings(request, resumed), _assumed_fields(recipe))
    matching(model.settings.trainable or "", model.trainable_names)
