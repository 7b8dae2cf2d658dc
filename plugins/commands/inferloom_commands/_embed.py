"""The `embed` command."""

import contextlib
import itertools
import typing
from collections.abc import Iterable, Iterator
from typing import Any

import attrs
import click
import numpy as np

from inferloom import InferloomError, Model, Pooling
from inferloom.arrays import Floats
from inferloom.errors import InvalidInput
from inferloom.registry import Registry
from inferloom_command_kit import (
    ClusterOptions,
    ModelOptions,
    Runner,
    adapter_flag,
    bundle,
    cluster_flags,
    command,
    escaped_text,
    json_line,
    model_flags,
    normalized,
    open_runner,
    section_option,
    table,
)
from inferloom_commands._bulk import run_bulk, write_output
from inferloom_commands._bulk_flags import BulkOptions, bulk_flags
from inferloom_commands._cluster_checks import check_cluster
from inferloom_commands._formats import CsvRows
from inferloom_commands._inputs import Inputs, Item, rereadable
from inferloom_commands._job import Job
from inferloom_commands._prompts import prompt_flags
from inferloom_commands._tokens import note_tokens, truncate_flag, verbose_prompt_flag

MAX_COMPARED = 1000

_EUCLIDEAN = 2
_LABEL_CHARACTERS = 40


@attrs.frozen(kw_only=True)
class Embedding:
    """How texts become vectors."""

    pooling: str | None
    norm: int | None
    instruction: str | None
    bidirectional: bool
    truncate: bool
    verbose_prompt: bool

    # None where not given, since the journal of an earlier run has no such settings.
    prefix: str | None = None
    prompt_name: str | None = None
    dimensions: int | None = None
    parse_special: bool | None = None
    adapter: str | None = None

    @property
    def _input_options(self) -> dict[str, Any]:
        names = ("instruction", "prompt_name", "parse_special", "adapter")
        return {name: getattr(self, name) for name in names} | {"prompt": self.prefix}

    def check(self, model: Model) -> None:
        """Raise what would fail every text."""
        pooling: Any = None if self.pooling == "none" else self.pooling
        model.embed([], pooling=pooling, dimensions=self.dimensions, **self._input_options)

    def records(
        self, model: Model, items: Iterable[Item]
    ) -> Iterator[dict[str, Any] | InferloomError]:
        texts = (self._with_tokens_noted(model, item.text) for item in items)
        for result in self._vectors(model, texts):
            if isinstance(result, InferloomError):
                yield result
            else:
                yield {"embedding": self._scaled(result)}

    def _with_tokens_noted(self, model: Model, text: str) -> str:
        if self.verbose_prompt:
            with contextlib.suppress(InferloomError):  # reported when the text is run
                tokens = model.embed_tokens(text, truncate=self.truncate, **self._input_options)
                note_tokens(model.tokenizer, tokens)
        return text

    def _vectors(self, model: Model, texts: Iterable[str]) -> Iterator[Floats | InferloomError]:
        shared = {
            "truncate": self.truncate,
            "bidirectional": self.bidirectional,
            **self._input_options,
        }
        if self.pooling == "none":
            for text in texts:
                try:
                    yield model.token_states(text, **shared)
                except InvalidInput as error:
                    yield error
        else:
            yield from model.embed_each(
                texts,
                errors="return",
                normalize=None if self.norm is None else self.norm == _EUCLIDEAN,
                pooling=self.pooling,
                dimensions=self.dimensions,
                **shared,
            )

    def _scaled(self, vectors: Floats) -> Floats:
        """The model applies the Euclidean norm itself, but only to a pooled vector."""
        if self.norm is None or (self.norm == _EUCLIDEAN and self.pooling != "none"):
            return vectors
        return normalized(vectors, self.norm)


_embedding_flags = bundle(
    "embedding",
    Embedding,
    click.option(
        "--pooling",
        type=click.Choice([*typing.get_args(Pooling), "none"]),
        help="How tokens become one vector; none gives one per token.  [default: the model's]",
    ),
    click.option(
        "--embd-normalize",
        "norm",
        type=click.IntRange(min=-1),
        metavar="N",
        help="-1 none, 0 to int16's range, 1 taxicab, 2 Euclidean, or a higher p-norm.  "
        "[default: the model's]",
    ),
    click.option(
        "--instruction",
        type=escaped_text,
        metavar="TEXT",
        help="Text before each input that is left out of the pooling.",
    ),
    click.option(
        "--bidirectional", is_flag=True, help="Let a decoder's tokens see those after them."
    ),
    section_option("Options")(
        "--prefix",
        option="prompt",
        type=escaped_text,
        metavar="TEXT",
        help="sentence-transformers' prompt, such as 'query: '.  [default: the model's]",
    ),
    click.option("--prompt-name", metavar="NAME", help="Use one of the model's own prompts."),
    click.option(
        "--dimensions",
        type=click.IntRange(min=1),
        metavar="N",
        help="Keep a vector's first N values.",
    ),
    click.option(
        "--parse-special", is_flag=True, default=None, help="Let a text spell control tokens."
    ),
    adapter_flag,
    truncate_flag,
    verbose_prompt_flag,
)


def build(registry: Registry) -> click.Command:
    @command(
        "embed",
        '-m sentence-transformers/all-MiniLM-L6-v2 -p "a cat" -p "a kitten" -p rain --similarity',
        "-m sentence-transformers/all-MiniLM-L6-v2 --lines texts.txt -o vectors.npy --resume",
    )
    @prompt_flags("text")
    @_embedding_flags
    @click.option("--similarity", is_flag=True, help="Print each pair's cosine, not the vectors.")
    @click.option("--json", "as_json", is_flag=True, help="Print JSON, as vectors are anyway.")
    @bulk_flags()
    @model_flags(lora=True)
    @cluster_flags(registry)
    def embed(
        model_options: ModelOptions,
        texts: list[str],
        bulk: BulkOptions,
        cluster: ClusterOptions | None,
        embedding: Embedding,
        similarity: bool,
        as_json: bool,
    ) -> None:
        """Print a JSON line with each text's vector, or write a matrix with -o NAME.npy."""
        check_cluster(cluster, bulk, verbose_prompt=embedding.verbose_prompt)
        inputs = bulk.inputs(texts)
        as_matrix = bulk.suffix == ".npy"
        as_table = bulk.wants_table(json_flag=as_json)
        embedding = attrs.evolve(embedding, adapter=model_options.adapter(embedding.adapter))
        needs_pooling = as_matrix or similarity or embedding.instruction or embedding.dimensions
        if embedding.pooling == "none" and needs_pooling:
            raise click.UsageError(
                "--pooling none gives a vector for each token, which does not go with "
                "a .npy file, --similarity, --instruction or --dimensions."
            )
        if similarity and (as_matrix or bulk.resume):
            raise click.UsageError("--similarity does not go with a .npy file or --resume.")

        job = Job(compute=embedding.records, failed={"embedding": None})
        with open_runner(model_options, registry, cluster) as runner:
            if cluster is None:
                runner.call(embedding.check)
            if similarity:
                with rereadable(inputs) as saved:
                    write_output(bulk, _similarities(job, runner, saved, bulk, json_flag=as_json))
                return
            run_bulk(
                job,
                inputs,
                bulk,
                runner,
                model_options=model_options,
                registry=registry,
                settings={"command": "embed", **attrs.asdict(embedding), "verbose_prompt": None},
                format="npy" if as_matrix else "json",
                columns={"embedding": "embedding"} if as_table else None,
                width=embedding.dimensions,
            )

    return embed


def _similarities(
    job: Job, runner: Runner, inputs: Inputs, bulk: BulkOptions, *, json_flag: bool
) -> bytes:
    items = list(itertools.islice(inputs.items(), MAX_COMPARED + 1))
    if not 0 < len(items) <= MAX_COMPARED:
        raise InvalidInput(
            f"--similarity compares from 1 to {MAX_COMPARED:,} texts. For more, write their "
            "vectors with -o NAME.npy."
        )
    vectors = [record["embedding"] for record in job.records(runner, items, strict=True)]
    units = normalized(np.stack(vectors), _EUCLIDEAN)
    cosines = np.clip(units @ units.T, -1, 1)
    if bulk.wants_table(json_flag=json_flag):
        format = CsvRows.of(inputs, {f"similarity_{item.index}": item.index for item in items})
        encoded = map(format.encode, items, (dict(enumerate(row)) for row in cosines))
        return format.header(len(items)) + b"".join(encoded)
    if json_flag or bulk.implies_json:
        return "".join(
            json_line({"index": item.index, **item.passed, "similarity": row}) + "\n"
            for item, row in zip(items, cosines, strict=True)
        ).encode()
    rows = [["", *(f"{item.index:6}" for item in items), ""]]
    for item, row in zip(items, cosines, strict=True):
        cells = (f"{cosine:6.3f}" for cosine in row)
        rows.append([str(item.index), *cells, item.text[:_LABEL_CHARACTERS]])
    return table(rows).encode()
