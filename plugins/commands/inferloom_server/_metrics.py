"""Prometheus metrics: llama-server's, summed over the models, and our own for each model."""

from collections.abc import Callable, Iterator, Mapping

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from inferloom import Completion
from inferloom.results import Stats

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)

_ENGINE_GAUGES = {
    "cache_tokens_used": "Tokens of the cache that requests hold.",
    "cache_tokens_limit": "Tokens that the cache can hold.",
}
_ENGINE_COUNTERS = {
    "computed_tokens": "Tokens that went through the model, for any job.",
    "cached_tokens": "Prompt tokens that were found in the cache.",
    "preemptions": "Sequences that were set aside because the cache was full.",
}


class Metrics(Collector):
    def __init__(self, stats: Callable[[], Mapping[str, Stats]]):
        self.predicted_tokens = 0
        self._stats = stats
        self._prompt_tokens = 0
        self._prompt_seconds = 0.0
        self._finished_tokens = 0
        self._predicted_seconds = 0.0
        self._longest = 0
        self._registry = prometheus_client.CollectorRegistry()
        self._registry.register(self)
        self._requests = self._histogram(
            "request", "From a request's arrival to the end of its answer.", "route", "status"
        )
        self._first_token = self._histogram(
            "first_token", "Time to the first token, waiting included.", "model"
        )
        self._token = self._histogram("token", "An answer's mean time between tokens.", "model")

    def text(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).observe(seconds)

    def count_prompt(self, model: str, done: Completion) -> None:
        usage = done.usage
        self._prompt_tokens += usage.prompt_tokens - usage.cached_tokens
        self._prompt_seconds += usage.prompt_seconds
        self._first_token.labels(model).observe(usage.prompt_seconds)

    def count_answer(self, model: str, done: Completion) -> None:
        count = len(done.tokens)
        self._finished_tokens += count
        self._predicted_seconds += done.usage.generation_seconds
        self._longest = max(self._longest, done.usage.prompt_tokens + count)
        if steps := done.usage.decode_steps:
            self._token.labels(model).observe(done.usage.generation_seconds / steps)

    def collect(self) -> Iterator[Metric]:
        by_model = self._stats()
        yield from self._of_llama_server(list(by_model.values()))
        kinds = ((GaugeMetricFamily, _ENGINE_GAUGES), (CounterMetricFamily, _ENGINE_COUNTERS))
        for kind, fields in kinds:
            for field, help in fields.items():
                family = kind(f"inferloom:{field}", help, labels=["model"])
                for model, stats in by_model.items():
                    family.add_metric([model], getattr(stats, field))
                yield family

    def _of_llama_server(self, engines: list[Stats]) -> Iterator[Metric]:
        def total(field: str) -> int:
            return sum(getattr(stats, field) for stats in engines)

        counters = {
            "prompt_tokens": ("Prompt tokens computed.", self._prompt_tokens),
            "prompt_tokens_cached": ("Prompt tokens found in the cache.", total("cached_tokens")),
            "prompt_seconds": ("Time until first tokens.", self._prompt_seconds),
            "tokens_predicted": ("Tokens generated.", self.predicted_tokens),
            "tokens_predicted_seconds": ("Time after first tokens.", self._predicted_seconds),
            "n_decode": ("Steps run.", total("steps")),
        }
        gauges = {
            "n_tokens_max": ("The longest sequence so far.", self._longest),
            "prompt_tokens_seconds": (
                "A request's mean prompt tokens a second.",
                ratio(self._prompt_tokens, self._prompt_seconds),
            ),
            "predicted_tokens_seconds": (
                "A request's mean generated tokens a second.",
                ratio(self._finished_tokens, self._predicted_seconds),
            ),
            "requests_processing": ("Sequences that are running.", total("running")),
            "requests_deferred": ("Sequences that are waiting.", total("waiting")),
            "n_busy_slots_per_decode": (
                "Mean sequences in a step.",
                ratio(total("sequence_steps"), total("steps")),
            ),
        }
        for kind, values in ((CounterMetricFamily, counters), (GaugeMetricFamily, gauges)):
            for name, (help, value) in values.items():
                yield kind(f"llamacpp:{name}", help, value)

    def _histogram(self, name: str, help: str, *labels: str) -> prometheus_client.Histogram:
        return prometheus_client.Histogram(
            f"inferloom:{name}_seconds", help, labels, registry=self._registry, buckets=_BUCKETS
        )


def ratio(amount: float, per: float) -> float:
    return amount / per if per else 0.0
