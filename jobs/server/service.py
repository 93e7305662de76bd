"""Answers /rank, /recommend and /events. Each method takes a parsed body, and gives the answer's."""

import difflib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ctrmill.etl.enrich.live.features import LiveFeatures, Rules
from ctrmill.etl.enrich.live.store import LiveStore, now
from ctrmill.etl.enrich.measures import Recent
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.logs.decoding import typed
from ctrmill.formats.logs.decoding.json_values import Size, column_of, columns_of, limit, limit_repeats
from ctrmill.train.inference.serving.model import ServedExport
from ctrmill.train.inference.serving.newest import NewestExport
from ctrmill.train.retrieval.retriever import MAX_TOP
from ctrmill.train.retrieval.serving import Answer, ServedRetriever

MAX_ROWS = 10_000
CANDIDATES = 100  # that /recommend has the click model rank

Json = dict[str, Any]
NamedValues = dict[str, pa.Array]

_WORDS = {dict: "an object", list: "a list", str: "text", int: "a whole number", bool: "true or false"}


def checked(body: Any, kinds: Mapping[str, type], required: Collection[str], place: str = "The body") -> Json:
    """Check that an object has these keys with these types, and no others. A null stands for a key that is left out."""
    if not isinstance(body, dict):
        raise DataError(f"{place} must be a JSON object.")
    found = {key: value for key, value in body.items() if value is not None}
    for key in (*required, *found):
        if key not in kinds:
            raise DataError(f"{place} has '{key:.60}', and takes only: {', '.join(kinds)}.")
        if type(found.get(key)) is not kinds[key]:
            raise DataError(f"{place} must have {_WORDS[kinds[key]]} as '{key}'.")
    return found


def _rows(body: Json, key: str) -> list[Json]:
    limit(f"The length of '{key}'", len(body[key]), MAX_ROWS)
    if set(map(type, body[key])) - {dict}:
        raise DataError(f"Each of '{key}' must be an object.")
    return list(body[key])


def _merged(context: Json, items: list[Json]) -> NamedValues:
    """The columns of both. An item's own value wins over the context's, unless it is null."""
    shared, own, size = columns_of([context]), columns_of(items), Size()
    limit_repeats(shared.values(), len(items))
    for name in shared.keys() & own.keys():
        own[name] = column_of(name, [context[name] if each.get(name) is None else each[name] for each in items], size)
    return shared | own


def _listed(name: str, column: pa.Array) -> list[Any]:
    try:
        return list(column.to_pylist())
    except OverflowError:
        raise DataError(f"'{name}' is a time outside the years 1 to 9999.") from None


def plain(column: np.ndarray) -> list[Any]:
    """An export's output, as values that JSON can hold."""
    return [each.decode() for each in column] if column.dtype == object else list(column.tolist())


@dataclass(frozen=True)
class Service:
    """The click model's exports, the live features and the retrieval model's exports. Each may be absent."""

    rankers: NewestExport[ServedExport] | None
    store: LiveStore | None
    retrievers: NewestExport[ServedRetriever] | None = None
    history: str | None = None  # --history

    @property
    def exports(self) -> NewestExport[ServedExport]:
        if not self.rankers:
            raise DataError("This server has no click model. Start it with a folder of those exports too.")
        return self.rankers

    @property
    def followed(self) -> list[NewestExport[Any]]:
        """The folders of exports that are served, the click model's first."""
        return [each for each in (self.rankers, self.retrievers) if each]

    def features(self) -> LiveFeatures | None:
        return self.store.current() if self.store else None

    def _check_names(self, names: Collection[str], rules: Rules | None) -> None:
        """Refuse a misspelled name, whose value would otherwise count as missing."""
        known = {name for each in self.followed for name in each.names}
        known |= {column.name for column in (rules.events.columns if rules else ())}
        for name in names:
            if rules and not rules.events.columns.find(name) and rules.made.find(name):
                raise DataError(f"'{name}' is made by the spec, so leave it out.")
            if name in known or (rules and rules.events.has(name)) or typed.top_columns(known, [name]):
                continue
            # With no state, any name may be a column. But a time that is misspelled would be taken as now.
            guesses = known if not rules or rules.knows_columns else {rules.events.time.name}.difference(names)
            hint = "".join(f" Did you mean '{each}'?" for each in difflib.get_close_matches(name[:100], guesses, 1))
            if hint or guesses is known:
                raise DataError(
                    f"'{name:.100}' is no {'column of the events' if rules else 'input of the export'}.{hint}"
                )

    def values(
        self, export: ServedExport, features: LiveFeatures | None, given: NamedValues, everything: bool
    ) -> NamedValues:
        """The export's inputs: what is given, and what the features add to that."""
        self._check_names(given, features.rules if features else None)
        if features:
            return features.values(given, export.inputs, now(), everything)
        return {name: typed.reached(given, name) for name in export.inputs}

    def rank(self, body: Any) -> Json:
        body = checked(body, {"context": dict, "items": list, "top": int, "features": bool}, ["items"])
        items, export, features = _rows(body, "items"), self.exports.current, self.features()
        if body.get("top", 1) < 1:
            raise DataError("'top' must be 1 or more.")
        if not items:
            return {"export": export.number, "items": []}
        given = _merged(body.get("context", {}), items)
        values = self.values(export, features, given, body.get("features", False))
        outputs = export.score(values, len(items), given, features.rules.decimal if features else None)
        order = np.argsort(-outputs["score"], kind="stable")[: body.get("top")]
        best = zip(order.tolist(), outputs["score"][order].tolist(), strict=True)
        ranked = [{"index": index, "score": score} for index, score in best]
        others = {name: plain(own[order]) for name, own in outputs.items() if name != "score"}
        if body.get("features"):
            limit_repeats(values.values(), len(order))
            used = (_listed(name, own.take(order % len(own))) for name, own in values.items())
            others["features"] = [dict(zip(values, row, strict=True)) for row in zip(*used, strict=True)]
        for name, column in others.items():
            for each, value in zip(ranked, column, strict=True):
                each[name] = value
        return {"export": export.number, "items": ranked}

    def history_column(self, retriever: ServedRetriever, rules: Rules) -> str:
        """The name of the spec's history of each user's items."""
        by, of = rules.find(retriever.user), rules.find(retriever.item)
        histories = (own for own in rules.plan.features if isinstance(own.measure, Recent) and own.by == (by,))
        found = [own.columns[own.of.index(of)].name for own in histories if of in own.of]
        if len(chosen := [name for name in found if self.history in (None, name)]) != 1:
            fix = "Add one to the spec; or if it has other names for them, train with a recipe that uses those."
            fix = f"Name one with --history: {', '.join(found)}." if found else fix
            raise UsageError(
                f"/recommend needs one of the [[histories]] of '{retriever.item}' by '{retriever.user}'. {fix}"
            )
        return chosen[0]

    def _retrieve(self, retriever: ServedRetriever, body: Json, top: int) -> Answer:
        """The user's `top` items, from the body's history or else from the live one."""
        given, features = columns_of([body.get("context", {})]), self.features()
        self._check_names(given.keys() - {retriever.user}, features.rules if features else None)
        if "history" not in body and not features:
            raise DataError("This server keeps no histories. Send 'history', or start it with --spec and --state.")
        live = [self.history_column(retriever, features.rules)] if features and "history" not in body else []
        if live and not typed.top_columns([retriever.user], list(given)):
            raise DataError(f"'context' must have '{retriever.user}', whose history is wanted.")
        if features:
            values = features.values(given, [*retriever.inputs, *live], now())
        else:
            given.setdefault(retriever.time, pa.array([now()], pa.timestamp("us", "UTC")))
            values = {name: typed.reached(given, name) for name in retriever.inputs}
        history = (values.pop(live[0]) if live else columns_of([{"history": body["history"]}])["history"]).flatten()
        if pa.types.is_nested(history.type):
            raise DataError("'history' must be a list of items.")
        for name, column in values.items():
            if not typed.is_plain(column.type) or (pa.types.is_nested(column.type) and name not in retriever.lists):
                raise DataError(f"'{name}' must be a single value.")
        return retriever.recommend(history, values, top, body.get("include_seen", False))

    def recommend(self, body: Any) -> Json:
        if not self.retrievers:
            raise DataError("This server has no retrieval model. Start it with --retrieve.")
        body = checked(
            body, {"context": dict, "history": list, "top": int, "candidates": int, "include_seen": bool}, []
        )
        top, retriever = body.get("top", 10), self.retrievers.current
        count = max(top, body.get("candidates", CANDIDATES)) if self.rankers else top
        if not 1 <= top <= count <= MAX_TOP:
            raise DataError(f"'top' and 'candidates' must be from 1 to {MAX_TOP:,}.")
        items, scores = self._retrieve(retriever, body, count)
        if not self.rankers:
            found = [{"item": item, "score": score} for item, score in zip(items, scores, strict=True)]
            return {"export": retriever.number, "retriever": retriever.number, "items": found}
        context = body.get("context", {})
        if not (self.store or retriever.user in self.rankers.names):
            context.pop(retriever.user, None)
        ranked = self.rank({"context": context, "items": [{retriever.item: item} for item in items], "top": top})
        found = [{"item": items[each.pop("index")]} | each for each in ranked["items"]]
        inputs = self.rankers.current.inputs
        asked = self.store.features.rules.asked_for(inputs) if self.store else inputs
        sent = [*context, retriever.item, *([self.store.features.rules.events.time.name] if self.store else [])]
        missing = [name for name in asked if not typed.top_columns([name], sent)]
        return {"export": ranked["export"], "retriever": retriever.number, "items": found, "missing": missing}

    def events(self, body: Any) -> Json:
        if not self.store:
            raise DataError("This server has no features to keep. Start it with --spec and --state.")
        body = checked(body, {"outcome": str, "rows": list}, ["rows"])
        rows, outcome, rules = _rows(body, "rows"), body.get("outcome"), self.store.features.rules
        given, _ = columns_of(rows), rules.sent(outcome)
        self._check_names(given if outcome is None else (), rules)
        counts = self.store.add(outcome, rows, given) if rows else {}
        return {sort: counts.get(sort, 0) for sort in ("accepted", "repeated", "too_late")}
