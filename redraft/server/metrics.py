"""What /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from redraft.runtime.core import EngineCore
from redraft.runtime.outputs.stream import OutputStream

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    def __init__(self, core: EngineCore) -> None:
        self.registry = registry = CollectorRegistry()

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"redraft_{name}", meaning, registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"redraft_{name}", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(
                f"redraft_{name}_seconds", meaning, buckets=_SECONDS, registry=registry
            )

        self.waiting = gauge("requests_waiting", "Requests in the queue.")
        running = gauge("requests_running", "Requests in the batch.")
        running.set_function(lambda: core.stats().running)
        cache = gauge("cache_use_ratio", "The share of the cache that running requests hold.")
        cache.set_function(lambda: core.stats().cache_use)
        self._requests = counter("requests", "Requests that have ended, by how.", "outcome")
        self._tokens = {
            "prompt_tokens": counter("prompt_tokens", "Tokens of finished requests' prompts."),
            "cached_tokens": counter("cached_tokens", "Those that the cache held already."),
            "completion_tokens": counter("completion_tokens", "Tokens of their answers."),
            "drafted_tokens": counter("drafted_tokens", "Draft tokens that the model checked."),
            "accepted_tokens": counter("accepted_tokens", "Draft tokens that reached the text."),
        }
        self._first_token = seconds("time_to_first_token", "From arrival, the queue included.")
        self._per_token = seconds("time_per_token", "A request's mean, after its first token.")
        self._latency = seconds("request_latency", "From arrival to the last token.")

    def refused(self, requests: int) -> None:
        self._requests.labels("queue_full").inc(requests)

    def ended(self, output: OutputStream) -> None:
        if not output.finished:
            self._requests.labels("error" if output.error else "cancelled").inc()
            return
        (last,) = output.chunks(start=output.chunk_count - 1)
        stats = last.stats
        assert stats is not None
        self._requests.labels(last.finish_reason).inc()
        for name, counter in self._tokens.items():
            counter.inc(getattr(stats, name))
        per_token = 1 / stats.tokens_per_second if stats.tokens_per_second else 0.0
        if per_token:
            self._per_token.observe(per_token)
        self._first_token.observe(stats.time_to_first_token)
        self._latency.observe(stats.time_to_first_token + per_token * (stats.completion_tokens - 1))
