"""Measures retrieval models on held-out events, against all items, beside popularity or beside one another."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow.compute as pc

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.store import leases
from ctrmill.formats.store.manifest import SPLITS
from ctrmill.train.data.events import TEST, VALID, Events, stored_events
from ctrmill.train.data.fields import Ids
from ctrmill.train.evaluation.sources import LabelledSource, StoredSplit, seen_logs, warn_of_seen
from ctrmill.train.report.findings import Evaluation
from ctrmill.train.retrieval import retriever
from ctrmill.train.retrieval.logs import EventReader
from ctrmill.train.retrieval.retriever import CHUNK_USERS, Retriever
from ctrmill.train.runs.run import Run
from ctrmill.train.settings import Device
from ctrmill.train.tasks.figures import Figures, Floats
from ctrmill.train.tasks.meter import Meter
from ctrmill.train.tasks.next_item import CUTOFFS, TASK, NextItem, gains
from ctrmill.train.tasks.paired import PairedRows

VALIDATION_USERS = 25_000  # of more, training is validated on so many


def _ranked(model: Retriever, events: Events, cases: Ids, top: int) -> tuple[Floats, Ids]:
    """Give the rank of each case's item in the model's `top`; and for each item, the best rank that it got."""
    ranks, best_ranks = np.full(len(cases), np.inf), np.full(len(events.catalogue) + 1, top + 1)
    for start in range(0, len(cases), CHUNK_USERS):
        own = cases[start : start + CHUNK_USERS]
        lists = model.best(events.before(own), top).items
        rows, places = np.nonzero(lists == events.items[own, None])
        ranks[start + rows] = places + 1
        np.minimum.at(best_ranks, lists.ravel(), np.tile(np.arange(1, top + 1), len(own)))
    return ranks, best_ranks[:-1]


def _meter(ranks: Floats) -> Meter:
    meter, ones = Meter(NextItem()), np.ones(len(ranks))
    meter.add(ones, ranks[:, None], ones, np.zeros(len(ranks), np.int64), None)
    return meter


def validate(model: Retriever, events: Events) -> dict[str, Figures]:
    """Give the figures by which training picks its best model, or nothing if no event is held out for that."""
    if not len(cases := events.cases(VALID)):
        return {}
    cases = np.random.default_rng(0).permutation(cases)[:VALIDATION_USERS]
    return {TASK: _meter(_ranked(model, events, cases, 10)[0]).metrics()[0]}


@dataclass(frozen=True)
class Cases:
    """One run's model, and the held-out events to measure it on."""

    run: Run
    model: Retriever
    events: Events
    split: int
    cases: Ids
    seen: tuple[str, ...]  # the logs behind them that the run was trained or chosen on
    rejected: int

    @staticmethod
    def open(run: Run, source: LabelledSource, towers: int | None, device: Device) -> "Cases":
        """Load the run, and read the events. In raw logs all count as held out, so each user's last is a case."""
        model, reader = retriever.load(run, towers, device), EventReader(run)
        if isinstance(source, StoredSplit):
            split, seen = SPLITS.index(source.split), source.seen_by(run)
            with leases.in_use(*(version.path for version in source.versions)):
                events = Events.gather(stored_events(source.versions), model.catalogue)
        else:
            logs = reader.open(source.given, source.reading)
            split, seen = TEST, seen_logs(run, source, logs)
            events = Events.gather(((TEST, table) for table in reader.events(logs)), model.catalogue)
        if not len(cases := events.cases(split)):
            raise DataError("Every held-out event repeats one of its user's items, so there is nothing to measure.")
        return Cases(run, replace(model, catalogue=events.catalogue), events, split, cases, seen, reader.read.rejected)

    def ranked(self, model: Retriever, top: int) -> tuple[Floats, Ids]:
        with terminal.progress(f"Ranking with {self.run.name}", None):
            return _ranked(model, self.events, self.cases, top)

    def _figures(self, model: Retriever) -> Figures:
        ranks, best_ranks = self.ranked(model, CUTOFFS[-1])
        found = _meter(ranks).details()[0]
        for cutoff in CUTOFFS:
            own = gains(ranks, cutoff) | {f"coverage@{cutoff}": 1.0 * (best_ranks <= cutoff)}
            found |= {key: float(values.mean()) for key, values in own.items()}
        return found

    def evaluation(self) -> Evaluation:
        events, counts = self.events, self.events.catalogue.counts
        popular = self._figures(Retriever(events.catalogue))
        found = Figures(
            self._figures(self.model),
            popularity=popular,
            items=len(counts),
            no_history=int(np.count_nonzero(np.diff(events.before(self.cases).only(self.model.known).offsets) == 0)),
            new_items=int(np.count_nonzero(counts[events.items[self.cases]] == 0)),
            repeats=int(np.count_nonzero(events.repeats & (events.splits == self.split))),
            single_events=events.single_events,
            ties=events.ties,
            segments=(),
        )
        step, split = self.run.best.state.step, SPLITS[self.split]
        return Evaluation.now(step=step, split=split, tasks={TASK: found}, curves={}, constant={TASK: popular})


def compare(sides: Sequence[Cases], level: float) -> dict[str, Figures]:
    """Give the paired differences of two runs, over users."""
    a, b = sides
    for each in sides:
        warn_of_seen(each.run, each.seen)
    users = [each.events.users.take(each.events.owners[each.cases]) for each in sides]
    items = [each.events.catalogue.items.take(each.events.items[each.cases]) for each in sides]
    places = pc.index_in(*users)
    if len(a.cases) != len(b.cases) or not items[1].take(places).equals(items[0]):
        raise DataError("The two runs read other users or items from these events. Give them one `by` and `item`.")
    ranks, ones = [each.ranked(each.model, 10)[0][:, None] for each in sides], np.ones(len(a.cases))
    answers = (ones, ranks[0]), (ones, ranks[1][np.asarray(places)])
    return {TASK: NextItem().compare(NextItem(), *answers, PairedRows(ones, level=level))}
