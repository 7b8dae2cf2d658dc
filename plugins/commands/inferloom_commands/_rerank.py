"""The `rerank` command."""

import click

from inferloom.errors import InvalidInput
from inferloom.registry import Registry
from inferloom_command_kit import (
    ModelOptions,
    adapter_flag,
    command,
    escaped_text,
    json_flag,
    load_model,
    model_flags,
    print_json,
    print_line,
    section_option,
    table,
)
from inferloom_commands._bulk_flags import BulkOptions, bulk_flags
from inferloom_commands._prompts import prompt_flags
from inferloom_commands._tokens import note_tokens, truncate_flag, verbose_prompt_flag


def build(registry: Registry) -> click.Command:
    @command(
        "rerank",
        '-m cross-encoder/ms-marco-MiniLM-L6-v2 -q "What do cats eat?" --lines documents.txt',
    )
    @click.option(
        "-q", "--query", required=True, type=escaped_text, metavar="TEXT", help="The question."
    )
    @prompt_flags("document")
    @click.argument("documents", nargs=-1, type=escaped_text)
    @click.option("--top", type=click.IntRange(min=1), metavar="N", help="Print only the best N.")
    @section_option("Options")(
        "--instruction",
        option="prompt",
        type=escaped_text,
        metavar="TEXT",
        help="For Qwen3-Reranker: what makes a document relevant.",
    )
    @adapter_flag
    @truncate_flag
    @json_flag
    @verbose_prompt_flag
    @bulk_flags(output=False)
    @model_flags(lora=True)
    def rerank(
        model_options: ModelOptions,
        query: str,
        texts: list[str],
        documents: tuple[str, ...],
        bulk: BulkOptions,
        top: int | None,
        instruction: str | None,
        adapter: str | None,
        truncate: bool,
        as_json: bool,
        verbose_prompt: bool,
    ) -> None:
        """Score documents against a query, and print them best first.

        Each line has the score, the document's index and its text.
        """
        items = list(bulk.inputs([*texts, *documents]).items())
        for item in items:
            if item.error is not None:
                raise InvalidInput(f"{bulk.path}, line {item.line}: {item.error}")

        options = {"prompt": instruction, "adapter": model_options.adapter(adapter)}
        with load_model(model_options, registry) as model:
            ranking = model.rerank(
                query, [item.text for item in items], truncate=truncate, **options
            )
            for ranked in sorted(ranking, key=lambda each: each.index) if verbose_prompt else ():
                note_tokens(model.tokenizer, ranked.tokens)

        best = [(items[ranked.index], ranked.score) for ranked in ranking[:top]]
        if as_json or bulk.implies_json:
            for item, score in best:
                print_json({"index": item.index, **item.passed, "score": score})
        else:
            print_line(
                table([f"{score:9.4f}", str(item.index), item.text] for item, score in best), end=""
            )

    return rerank
