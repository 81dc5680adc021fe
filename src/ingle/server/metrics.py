"""What /metrics reports."""

from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ingle import Model, Reply
from ingle.server.pool import Served

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Meters:
    """Labels come from the routes and the served models, never from a request, so the series are bounded."""

    def __init__(self, models: Sequence[Served]) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._names = {model: name for name, model in models}
        self.requests = Counter("ingle_requests", "Finished requests", ["path", "status"], registry=registry)
        self.in_flight = Gauge("ingle_requests_in_flight", "Requests running or queued", registry=registry)
        self._tokens = {
            kind: Counter(f"ingle_{kind}", f"Sum of usage.{kind}", ["model"], registry=registry)
            for kind in ("prompt_tokens", "cached_tokens", "completion_tokens")
        }
        self._times = {
            kind: Histogram(f"ingle_{kind}_seconds", f"metrics.{kind}", ["model"], registry=registry, buckets=_SECONDS)
            for kind in ("queue_time", "time_to_first_token", "time_per_output_token", "total_time")
        }
        state = Gauge("ingle_model_state", "0 cold, 1 warm, 2 active", ["model"], registry=registry)
        for name, model in models:
            state.labels(name).set_function(lambda model=model: int(model.state))  # type: ignore[misc]

    def observe(self, model: Model, reply: Reply) -> None:
        name = self._names[model]
        for kind, counter in self._tokens.items():
            counter.labels(name).inc(getattr(reply.usage, kind))
        for kind, histogram in self._times.items():
            histogram.labels(name).observe(getattr(reply.metrics, kind))
