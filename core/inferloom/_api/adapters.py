"""Opens the adapters that `load` is given, and those that come with the model."""

from collections.abc import Mapping

from inferloom import sources
from inferloom._adapters.low_rank import settings_of
from inferloom._adapters.placing import changes_of_ops, digest_of
from inferloom._checkpoint.checkpoint import Checkpoint
from inferloom._graph.adapted import Adapters, variant_rank
from inferloom._graph.builder import Graph
from inferloom._jobs.setup import Adapter
from inferloom.errors import InvalidInput
from inferloom.loader import Progress
from inferloom.registry import Registry

MAX_ADAPTERS = 256


def check_names(given: object) -> None:
    if not isinstance(given, Mapping) or not all(name and isinstance(name, str) for name in given):
        raise InvalidInput(f"adapters= maps names to sources, which {given!r:.80} does not.")
    if len(given) > MAX_ADAPTERS:
        raise InvalidInput(f"{len(given):,} adapters are more than the limit of {MAX_ADAPTERS}.")


def load_adapters(
    given: Mapping[str, sources.Source],
    checkpoint: Checkpoint,
    graph: Graph,
    registry: Registry,
    progress: Progress | None,
) -> tuple[Adapters, dict[str, Adapter]]:
    """What the plan needs of them, and what jobs need."""

    def build(probed: Checkpoint) -> Graph:
        return sources.build_graph(probed, registry, context=graph.context)[0]

    placed, named = [], {}
    for name, source in {**checkpoint.adapters, **given}.items():
        adapter = sources.open_adapter(source, registry, progress=progress)
        changes = sources.adapter_changes(checkpoint, adapter, registry)
        placed.append(changes_of_ops(checkpoint, changes, graph, build, adapter.source))
        c = settings_of(adapter)
        named[name] = Adapter(
            number=len(placed),
            rank=variant_rank(placed[-1]),
            digest=digest_of(changes),
            prompt=c.text("lora.prompt_prefix") if "lora.prompt_prefix" in c else None,
        )
    return Adapters(changes=placed, half=sources.half_type(registry)), named
