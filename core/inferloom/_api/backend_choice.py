"""Chooses a backend that can take a model, and compiles the model's plan on it."""

import logging
from collections.abc import Iterator

import attrs

from inferloom._graph.adapted import Adapters
from inferloom._graph.architecture import Outputs
from inferloom._graph.builder import Graph
from inferloom._graph.features import MAPPED, Q4_0_CACHE, SAVED_PAGES, STAGES
from inferloom._graph.planning import make_plan
from inferloom._graph.prediction_head import PredictionHead
from inferloom._graph.stages import Stages, with_stages
from inferloom.backend import Backend, Plan, Program, Settings
from inferloom.errors import BackendError, ModelTooLarge
from inferloom.registry import Registry

_log = logging.getLogger("inferloom.loading")


@attrs.frozen(kw_only=True)
class Compiled:
    backend: Backend
    plan: Plan
    program: Program
    stages: Stages


def candidates(name: str, registry: Registry) -> Iterator[Backend]:
    """The backends to try, in order. One that is named is checked at once, and stands alone."""
    if name == "auto":
        return _available_by_priority(registry)
    backend = registry.backends.require(str(name), BackendError)
    if reason := backend.unavailable():
        raise BackendError(f"The backend {name!r} cannot run. {reason}")
    return iter([backend])


def compile_on_first(
    backends: Iterator[Backend],
    graph: Graph,
    outputs: Outputs,
    settings: Settings,
    registry: Registry,
    *,
    saves_pages: bool = False,
    adapters: Adapters | None = None,
    prediction: PredictionHead | None = None,
) -> Compiled:
    """If every backend refuses the model, the error is that of the one that was preferred."""
    refusals: dict[str, BackendError] = {}
    for backend in backends:
        try:
            if settings.mapped:
                _require(backend, MAPPED, "leave weights in files", "mapped=True")
            if "q4_0" in (settings.key_type, settings.value_type):
                _require(backend, Q4_0_CACHE, "keep its cache in 4 bits", "that cache type")
            if saves_pages:
                _require(backend, SAVED_PAGES, "keep its cache on disk", "cache_dir=")
            plan = make_plan(graph, outputs, backend, registry.kernels.values(), prediction)
            stages = Stages()
            staged = with_stages(plan, stages) if STAGES in backend.features else plan
            whole = staged if adapters is None else adapters.added_to(staged, backend)
            program = backend.compile(whole, settings)
        except ModelTooLarge:
            raise  # the next backend would take the same memory, or be many times slower
        except BackendError as refusal:
            # Without its traceback, which would keep the weights that it had loaded alive.
            refusals[backend.name] = BackendError(str(refusal))
        except MemoryError:
            refusals[backend.name] = BackendError("There is not enough memory to load the model.")
        else:
            for name, error in refusals.items():
                _log.warning("Using the backend %r in place of %r. %s", backend.name, name, error)
            return Compiled(backend=backend, plan=plan, program=program, stages=stages)
    if refusals:
        raise next(iter(refusals.values()))
    raise BackendError(f"No backend can run here. {registry.backends.listing()}")


def _available_by_priority(registry: Registry) -> Iterator[Backend]:
    ranked = [each for each in registry.backends.claims() if each.priority is not None]
    for backend in sorted(ranked, key=lambda each: -(each.priority or 0)):
        if (reason := backend.unavailable()) is None:
            yield registry.backends[backend.name]  # fails if that name is disputed
        else:
            level = logging.WARNING if backend.expected else logging.INFO
            _log.log(level, "Not using the backend %r. %s", backend.name, reason)


def _require(backend: Backend, feature: str, ability: str, option: str) -> None:
    if feature not in backend.features:
        raise BackendError(
            f"The backend {backend.name!r} lacks the feature {feature!r}: it cannot {ability}. "
            f"Choose another backend, or load without {option}."
        )
