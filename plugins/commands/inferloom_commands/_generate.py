"""The `generate` command."""

from typing import Any

import click

from inferloom.registry import Registry
from inferloom_command_kit import (
    ClusterOptions,
    ModelOptions,
    cluster_flags,
    command,
    generation_flags,
    json_flag,
    model_flags,
)
from inferloom_commands._answers import Answerer
from inferloom_commands._bulk_flags import BulkOptions, bulk_flags
from inferloom_commands._cluster_checks import check_cluster
from inferloom_commands._prompts import prompt_flags
from inferloom_commands._tokens import verbose_prompt_flag


def build(registry: Registry) -> click.Command:
    @command(
        "generate",
        '-m HuggingFaceTB/SmolLM2-135M-Instruct -p "Once upon a time" -n 64',
        "-m google-t5/t5-small --template 'translate English to German: {}' --lines en.txt",
    )
    @generation_flags(registry)
    @prompt_flags("prompt")
    @json_flag
    @verbose_prompt_flag
    @bulk_flags()
    @model_flags(cache_dir=True, draft=True, lora=True)
    @cluster_flags(registry)
    def generate(
        model_options: ModelOptions,
        texts: list[str],
        bulk: BulkOptions,
        cluster: ClusterOptions | None,
        options: dict[str, Any],
        as_json: bool,
        verbose_prompt: bool,
    ) -> None:
        """Continue a prompt as it is, with no chat template, and print what follows it."""
        check_cluster(cluster, bulk, verbose_prompt=verbose_prompt)
        inputs = bulk.inputs(texts)
        answerer = Answerer.from_flags(
            options, model_options, bulk, json_flag=as_json, verbose_prompt=verbose_prompt
        )
        answerer.check_output(bulk, one_each=inputs.path is not None)
        answerer.run(inputs, bulk, model_options, registry, cluster)

    return generate
