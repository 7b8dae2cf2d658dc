"""The flags that move a command's work to a Ray cluster, and loading a model here or there."""

import contextlib
from collections.abc import Iterator
from typing import Any

import click

from inferloom import Model
from inferloom.registry import Registry
from inferloom_commands._bulk_flags import BulkOptions
from inferloom_commands._flags import Decorator, Flag, bundle
from inferloom_commands._model import ModelOptions, load_model
from inferloom_ray import Cluster, RemoteModel


def _cluster(ray: str | None, workers: int | None) -> Cluster | None:
    if ray is None and workers is not None:
        raise click.UsageError("--workers needs --ray.")
    return None if ray is None else Cluster(address=ray, workers=workers)


# Gives the command `cluster`, which is None without --ray.
ray_flags: Decorator = bundle(
    "cluster",
    _cluster,
    Flag(
        ["--ray"],
        section="Model",
        metavar="ADDRESS",
        help="Run on a Ray cluster: HOST:PORT, auto, or local to start one here.",
    ),
    Flag(
        ["--workers"],
        section="Model",
        type=click.IntRange(1, 100_000),
        metavar="N",
        help="How many copies of the model run there.  [default: one for each node or GPU]",
    ),
)


def check_bulk(cluster: Cluster | None, bulk: BulkOptions, *, verbose_prompt: bool) -> None:
    if cluster is not None and bulk.path is None:
        raise click.UsageError("--ray needs --lines or --jsonl.")
    if cluster is not None and verbose_prompt:
        raise click.UsageError("--verbose-prompt does not go with --ray.")


@contextlib.contextmanager
def load_anywhere(
    cluster: Cluster | None, options: ModelOptions, registry: Registry, **keywords: Any
) -> Iterator[Model | RemoteModel]:
    if cluster is None:
        with load_model(options, registry, **keywords) as model:
            yield model
    else:
        keywords = {**options.keywords, **keywords}
        with cluster.connect(keywords) as workers:
            yield RemoteModel(workers, options.source, keywords, registry.extras)
