"""The `generate` command."""

from typing import Any

import click

from inferloom.registry import Registry
from inferloom_commands._answers import Answerer
from inferloom_commands._bulk import Origin
from inferloom_commands._bulk_flags import BulkOptions, bulk_flags
from inferloom_commands._flags import command, json_flag
from inferloom_commands._generation_flags import generation_flags
from inferloom_commands._model import ModelOptions, model_flags
from inferloom_commands._ray import check_bulk, load_anywhere, ray_flags
from inferloom_commands._text import escape_flag, prompt_flags
from inferloom_commands._tokens import verbose_prompt_flag
from inferloom_ray import Cluster


def build(registry: Registry) -> click.Command:
    @command(
        "generate",
        '-m HuggingFaceTB/SmolLM2-135M-Instruct -p "Once upon a time" -n 64',
        "-m google-t5/t5-small --template 'translate English to German: {}' --lines en.txt",
    )
    @generation_flags(registry)
    @prompt_flags("prompt")
    @escape_flag
    @json_flag
    @verbose_prompt_flag
    @bulk_flags
    @model_flags
    @ray_flags
    def generate(
        model_options: ModelOptions,
        texts: list[str],
        bulk: BulkOptions,
        cluster: Cluster | None,
        options: dict[str, Any],
        as_json: bool,
        verbose_prompt: bool,
    ) -> None:
        """Continue a prompt as it is, with no chat template, and print what follows it."""
        check_bulk(cluster, bulk, verbose_prompt=verbose_prompt)
        inputs = bulk.inputs(texts)
        answerer = Answerer(
            options=options, as_json=as_json or bulk.implies_json, verbose_prompt=verbose_prompt
        )
        answerer.check_output(bulk, one_each=inputs.path is not None)
        with load_anywhere(cluster, model_options, registry) as model:
            settings = {"command": "generate", **options}
            answerer.run(Origin(model, model_options, registry, settings), inputs, bulk)

    return generate
