"""What /metrics reports."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from redraft.runtime.core import EngineCore
from redraft.runtime.outputs.stream import OutputStream

_BUCKET_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
# Each of these sums the field of the same name in the finished requests' stats.
_TOKEN_COUNTERS = {
    "prompt_tokens": "Tokens of finished requests' prompts.",
    "cached_tokens": "Those that the cache held already.",
    "completion_tokens": "Tokens of their answers.",
    "drafted_tokens": "Draft tokens that the model checked.",
    "accepted_tokens": "Draft tokens that reached the text.",
}


class Metrics:
    def __init__(self, core: EngineCore, count_waiting: Callable[[], int]) -> None:
        self.registry = CollectorRegistry()
        self._add_gauge("requests_waiting", "Requests in the queue.", count_waiting)
        self._add_gauge("requests_running", "Requests in the batch.", lambda: core.stats().running)
        self._add_gauge(
            "cache_use_ratio",
            "The share of the cache that running requests hold.",
            lambda: core.stats().cache_use,
        )
        self._requests = self._counter("requests", "Requests that have ended, by how.", "outcome")
        self._token_counters = {
            name: self._counter(name, meaning) for name, meaning in _TOKEN_COUNTERS.items()
        }
        self._time_to_first_token = self._histogram(
            "time_to_first_token_seconds", "From arrival, the queue included."
        )
        self._time_per_token = self._histogram(
            "time_per_token_seconds", "A request's mean, after its first token."
        )
        self._latency = self._histogram(
            "request_latency_seconds", "From arrival to the last token."
        )

    def record_refused(self, count: int) -> None:
        """Count requests that found the queue full."""
        self._requests.labels("queue_full").inc(count)

    def record_ended(self, output: OutputStream) -> None:
        """Count a request that has finished, failed or been cancelled."""
        if not output.finished:
            self._requests.labels("error" if output.error else "cancelled").inc()
            return
        (last_chunk,) = output.chunks(start=output.chunk_count - 1)
        stats = last_chunk.stats
        assert stats is not None
        self._requests.labels(last_chunk.finish_reason).inc()
        for name, counter in self._token_counters.items():
            counter.inc(getattr(stats, name))

        self._time_to_first_token.observe(stats.time_to_first_token)
        latency = stats.time_to_first_token
        if stats.tokens_per_second:  # which is 0 if no token followed the first
            seconds_per_token = 1 / stats.tokens_per_second
            self._time_per_token.observe(seconds_per_token)
            latency += seconds_per_token * (stats.completion_tokens - 1)
        self._latency.observe(latency)

    def _add_gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        Gauge(f"redraft_{name}", meaning, registry=self.registry).set_function(read)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"redraft_{name}", meaning, labels, registry=self.registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(
            f"redraft_{name}", meaning, buckets=_BUCKET_SECONDS, registry=self.registry
        )
