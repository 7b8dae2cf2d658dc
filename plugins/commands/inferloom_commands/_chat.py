"""The `chat` command."""

from typing import Any

import attrs
import click

from inferloom.registry import Registry
from inferloom_command_kit import (
    ClusterOptions,
    ModelOptions,
    chat_template_flag,
    cluster_flags,
    command,
    escaped_text,
    generation_flags,
    json_flag,
    load_model,
    model_flags,
    read_prompt,
)
from inferloom_commands._answers import Answerer
from inferloom_commands._bulk_flags import BulkOptions, bulk_flags
from inferloom_commands._cluster_checks import check_cluster
from inferloom_commands._interactive import InteractiveChat
from inferloom_commands._prompts import prompt_flags
from inferloom_commands._tokens import verbose_prompt_flag


def build(registry: Registry) -> click.Command:
    @command(
        "chat",
        "-m HuggingFaceTB/SmolLM2-135M-Instruct",
        '-m HuggingFaceTB/SmolLM2-135M-Instruct --system "Be brief." -p "What is a loom?"',
    )
    @generation_flags(registry)
    @prompt_flags("message")
    @click.option(
        "-sys",
        "--system",
        "--system-prompt",
        type=escaped_text,
        metavar="TEXT",
        help="The system message.",
    )
    @click.option(
        "-sysf",
        "--system-file",
        "--system-prompt-file",
        metavar="FILE",
        help="Read --system from a file.",
    )
    @chat_template_flag
    @json_flag
    @verbose_prompt_flag
    @bulk_flags()
    @model_flags(cache_dir=True, draft=True, lora=True)
    @cluster_flags(registry)
    def chat(
        model_options: ModelOptions,
        texts: list[str],
        bulk: BulkOptions,
        cluster: ClusterOptions | None,
        options: dict[str, Any],
        system: str | None,
        system_file: str | None,
        chat_template: str | None,
        as_json: bool,
        verbose_prompt: bool,
    ) -> None:
        """Answer a message through the model's chat template, or hold a conversation.

        Without -p, -f, --lines, --jsonl or --csv, each line of standard input is your next turn.
        Ctrl-C stops an answer, and Ctrl-D leaves.
        """
        if system_file is not None:
            if system is not None:
                raise click.UsageError("Give either --system or --system-file, not both.")
            system = read_prompt(system_file)
        check_cluster(cluster, bulk, verbose_prompt=verbose_prompt)
        inputs = bulk.inputs(texts, takes_messages=True) if texts or bulk.path else None
        if inputs is None and bulk.output is not None:
            raise click.UsageError("-o needs -p, -f, --lines, --jsonl or --csv.")
        answerer = Answerer.from_flags(
            options,
            model_options,
            bulk,
            json_flag=as_json,
            verbose_prompt=verbose_prompt,
            opening=[] if system is None else [{"role": "system", "content": system}],
        )
        answerer.check_output(bulk, one_each=inputs is None or inputs.path is not None)

        keywords = {**model_options.keywords, "chat_template": chat_template}
        model_options = attrs.evolve(model_options, keywords=keywords)
        if inputs is not None:
            answerer.run(inputs, bulk, model_options, registry, cluster)
            return
        with load_model(model_options, registry) as model:
            model.check_options("chat", **answerer.options)  # before anyone has typed
            InteractiveChat(answerer, model, bulk.template).run()

    return chat
