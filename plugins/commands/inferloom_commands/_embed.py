"""The `embed` command."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator

import attrs
import click
import numpy as np

from inferloom import InferloomError, Model
from inferloom.arrays import Floats
from inferloom.errors import InvalidInput
from inferloom.registry import Registry
from inferloom_commands import _bulk
from inferloom_commands._bulk_flags import BulkOptions, bulk_flags
from inferloom_commands._flags import Flag, bundle, command
from inferloom_commands._formats import Format, JsonLines, NpyRows
from inferloom_commands._inputs import Inputs, Item
from inferloom_commands._job import Job, Record
from inferloom_commands._model import ModelOptions, model_flags
from inferloom_commands._norms import EUCLIDEAN, NO_NORM, normalized
from inferloom_commands._output import json_line, table
from inferloom_commands._ray import check_bulk, load_anywhere, ray_flags
from inferloom_commands._text import escape_flag, escaped_text, prompt_flags
from inferloom_commands._tokens import TRUNCATE, VERBOSE_PROMPT, note_tokens
from inferloom_ray import Cluster, RemoteModel

MAX_COMPARED = 1000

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

    def records(self, model: Model, items: Iterable[Item]) -> Iterator[Record | InferloomError]:
        for result in self._vectors(model, (self._shown(model, item.text) for item in items)):
            yield (
                result
                if isinstance(result, InferloomError)
                else {"embedding": self._scaled(result)}
            )

    def _shown(self, model: Model, text: str) -> str:
        if self.verbose_prompt:
            with contextlib.suppress(InferloomError):  # reported when the text is run
                note_tokens(
                    model.tokenizer, model.tokenizer.encode((self.instruction or "") + text)
                )
        return text

    def _vectors(self, model: Model, texts: Iterable[str]) -> Iterator[Floats | InferloomError]:
        shared = {"truncate": self.truncate, "bidirectional": self.bidirectional}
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
                normalize=None if self.norm is None else self.norm == EUCLIDEAN,
                pooling=self.pooling,
                instruction=self.instruction,
                **shared,
            )

    def _scaled(self, vectors: Floats) -> Floats:
        """The model applies the Euclidean norm itself, but only to a pooled vector."""
        if self.norm is None or (self.norm == EUCLIDEAN and self.pooling != "none"):
            return vectors
        return normalized(vectors, self.norm)


_embedding_flags = bundle(
    "embedding",
    Embedding,
    Flag(
        ["--pooling"],
        type=click.Choice(["mean", "cls", "last", "max", "none"]),
        help="How tokens become one vector; none gives one per token.  [default: the model's]",
    ),
    Flag(
        ["--embd-normalize", "norm"],
        type=click.IntRange(min=NO_NORM),
        metavar="N",
        help="-1 none, 0 to int16's range, 1 taxicab, 2 Euclidean, or a higher p-norm.  "
        "[default: the model's]",
    ),
    Flag(
        ["--instruction"],
        type=escaped_text,
        metavar="TEXT",
        help="Text before each input that is left out of the pooling.",
    ),
    Flag(["--bidirectional"], is_flag=True, help="Let a decoder's tokens see those after them."),
    TRUNCATE,
    VERBOSE_PROMPT,
)


def build(registry: Registry) -> click.Command:
    @command(
        "embed",
        '-m sentence-transformers/all-MiniLM-L6-v2 -p "a cat" -p "a kitten" -p rain --similarity',
        "-m sentence-transformers/all-MiniLM-L6-v2 --lines texts.txt -o vectors.npy --resume",
    )
    @prompt_flags("text")
    @escape_flag
    @_embedding_flags
    @click.option("--similarity", is_flag=True, help="Print each pair's cosine, not the vectors.")
    @click.option("--json", "as_json", is_flag=True, help="Print JSON, as vectors are anyway.")
    @bulk_flags
    @model_flags
    @ray_flags
    def embed(
        model_options: ModelOptions,
        texts: list[str],
        bulk: BulkOptions,
        cluster: Cluster | None,
        embedding: Embedding,
        similarity: bool,
        as_json: bool,
    ) -> None:
        """Print a JSON line with each text's vector, or write a matrix with -o NAME.npy."""
        check_bulk(cluster, bulk, verbose_prompt=embedding.verbose_prompt)
        inputs = bulk.inputs(texts)
        as_matrix = bulk.suffix == ".npy"
        if embedding.pooling == "none" and (as_matrix or similarity or embedding.instruction):
            raise click.UsageError(
                "--pooling none gives a vector for each token, which does not go with "
                "a .npy file, --similarity or --instruction."
            )
        if similarity and (as_matrix or bulk.resume):
            raise click.UsageError("--similarity does not go with a .npy file or --resume.")

        job = Job(compute=embedding.records, failed={"embedding": None})
        with load_anywhere(cluster, model_options, registry) as model:
            if similarity:
                text = _similarities(job, model, inputs, as_json=as_json or bulk.implies_json)
                _bulk.write_all(bulk, text.encode())
                return
            form: Format = NpyRows(model.info.embedding_width or 0) if as_matrix else JsonLines()
            settings = {"command": "embed", **attrs.asdict(embedding), "verbose_prompt": None}
            origin = _bulk.Origin(model, model_options, registry, settings)
            _bulk.run(job, inputs, bulk, form, origin)

    return embed


def _similarities(job: Job, model: Model | RemoteModel, inputs: Inputs, *, as_json: bool) -> str:
    items = list(itertools.islice(inputs.items(), MAX_COMPARED + 1))
    if not 0 < len(items) <= MAX_COMPARED:
        raise InvalidInput(
            f"--similarity compares from 1 to {MAX_COMPARED:,} texts. For more, write their "
            "vectors with -o NAME.npy."
        )
    vectors = [record["embedding"] for record in job.records(model, items, strict=True)]
    units = normalized(np.stack(vectors), EUCLIDEAN)
    cosines = np.clip(units @ units.T, -1, 1)
    if as_json:
        return "".join(
            json_line({"index": item.index, **item.passed, "similarity": row}) + "\n"
            for item, row in zip(items, cosines, strict=True)
        )
    rows = [["", *(f"{item.index:6}" for item in items), ""]]
    for item, row in zip(items, cosines, strict=True):
        cells = (f"{cosine:6.3f}" for cosine in row)
        rows.append([str(item.index), *cells, item.text[:_LABEL_CHARACTERS]])
    return table(rows)
