"""What /metrics reports."""

import time
from collections.abc import Iterator

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ctrmill.etl.enrich.clocks import NEVER, SECOND
from ctrmill.jobs.server.service import Service

_BUCKETS = 0.001, 0.0025, 0.005, 0.0075, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5


class Metrics(Collector):
    def __init__(self, service: Service) -> None:
        self._service, own = service, prometheus.CollectorRegistry()
        self.requests = prometheus.Counter("ctrmill_requests", "Requests.", ["route", "status"], registry=own)
        self.seconds = prometheus.Histogram(
            "ctrmill_request_seconds", "The latency of requests.", ["route"], buckets=_BUCKETS, registry=own
        )
        self.events = prometheus.Counter("ctrmill_events", "Rows sent to /events.", ["result"], registry=own)
        self.failing = prometheus.Gauge("ctrmill_failing", "1 if this last failed.", ["work"], registry=own)
        prometheus.ProcessCollector(registry=own)
        own.register(self)
        self.registry = own

    def collect(self) -> Iterator[Metric]:
        exports, store, now = self._service.followed[0], self._service.store, time.time()
        export = exports.current
        yield GaugeMetricFamily("ctrmill_export", "The number of the export that is served.", export.number)
        yield GaugeMetricFamily("ctrmill_export_age_seconds", "Since it was written.", now - export.made_at)
        damaged = sum(len(each.damaged) for each in self._service.followed)
        yield GaugeMetricFamily("ctrmill_damaged_exports", "Newer exports that cannot be loaded.", damaged)
        if retrievers := self._service.retrievers:
            yield GaugeMetricFamily(
                "ctrmill_retriever", "The number of the retrieval export.", retrievers.current.number
            )
        if store and (end := store.features.rules.end) > -NEVER:
            yield GaugeMetricFamily("ctrmill_state_age_seconds", "Since the end of enrich's state.", now - end / SECOND)
        values = CounterMetricFamily("ctrmill_values", "Values that this export has encoded.", labels=["field"])
        unseen = CounterMetricFamily("ctrmill_unseen_values", "Those with no id of their own.", labels=["field"])
        share = GaugeMetricFamily("ctrmill_unseen_share", "Their share, since the export was loaded.", labels=["field"])
        for field, (count, rare) in export.unseen().items():
            values.add_metric([field], count)
            unseen.add_metric([field], rare)
            share.add_metric([field], rare / max(count, 1))
        yield from (values, unseen, share)
