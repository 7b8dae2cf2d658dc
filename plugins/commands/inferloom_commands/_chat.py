"""The `chat` command."""

from typing import Any

import click

from inferloom import Model
from inferloom.registry import Registry
from inferloom_commands._answers import Answerer
from inferloom_commands._bulk import Origin
from inferloom_commands._bulk_flags import BulkOptions, bulk_flags
from inferloom_commands._conversation import Conversation
from inferloom_commands._flags import command, json_flag
from inferloom_commands._generation_flags import generation_flags
from inferloom_commands._inputs import Item
from inferloom_commands._model import ModelOptions, chat_template_flag, model_flags
from inferloom_commands._ray import check_bulk, load_anywhere, ray_flags
from inferloom_commands._text import escape_flag, escaped_text, prompt_flags, read_prompt
from inferloom_commands._tokens import verbose_prompt_flag
from inferloom_ray import Cluster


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
    @escape_flag
    @json_flag
    @verbose_prompt_flag
    @bulk_flags
    @model_flags
    @ray_flags
    def chat(
        model_options: ModelOptions,
        texts: list[str],
        bulk: BulkOptions,
        cluster: Cluster | None,
        options: dict[str, Any],
        system: str | None,
        system_file: str | None,
        chat_template: str | None,
        as_json: bool,
        verbose_prompt: bool,
    ) -> None:
        """Answer a message through the model's chat template, or hold a conversation.

        Without -p, -f, --lines or --jsonl, each line of standard input is your next turn.
        Ctrl-C stops an answer, and Ctrl-D leaves.
        """
        if system_file is not None:
            if system is not None:
                raise click.UsageError("Give either --system or --system-file, not both.")
            system = read_prompt(system_file)
        check_bulk(cluster, bulk, verbose_prompt=verbose_prompt)
        inputs = bulk.inputs(texts, takes_messages=True) if texts or bulk.path else None
        if inputs is None and bulk.output is not None:
            raise click.UsageError("-o needs -p, -f, --lines or --jsonl.")
        answerer = Answerer(
            options=options,
            as_json=as_json or bulk.implies_json,
            verbose_prompt=verbose_prompt,
            opening=[] if system is None else [{"role": "system", "content": system}],
        )
        answerer.check_output(bulk, one_each=inputs is None or inputs.path is not None)

        with load_anywhere(cluster, model_options, registry, chat_template=chat_template) as model:
            if isinstance(model, Model):
                # A missing or broken template should fail once, and before anyone has typed.
                model.chat_tokens(answerer.prompt(Item(index=0, text="Hello")), **options)
            if inputs is None:
                assert isinstance(model, Model)  # --ray needs a file of inputs
                Conversation(answerer, model, bulk.template).run()
                return
            settings = {
                "command": "chat",
                "system": system,
                "chat_template": chat_template or model.tokenizer.chat_template,
                **options,
            }
            answerer.run(Origin(model, model_options, registry, settings), inputs, bulk)

    return chat
