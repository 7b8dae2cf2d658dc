"""What a bulk command cannot do on a cluster."""

import click

from inferloom_command_kit import ClusterOptions
from inferloom_commands._bulk_flags import BulkOptions


def check_cluster(
    cluster: ClusterOptions | None, bulk: BulkOptions, *, verbose_prompt: bool
) -> None:
    if cluster is not None and bulk.path is None:
        raise click.UsageError(f"--{cluster.kind.name} needs --lines, --jsonl or --csv.")
    if cluster is not None and verbose_prompt:
        raise click.UsageError(f"--verbose-prompt does not go with --{cluster.kind.name}.")
