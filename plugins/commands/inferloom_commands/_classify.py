"""The `classify` command."""

from collections.abc import Iterable, Iterator
from typing import Any

import attrs
import click

from inferloom import InferloomError, Model
from inferloom.registry import Registry
from inferloom_command_kit import (
    ClusterOptions,
    ModelOptions,
    adapter_flag,
    bundle,
    cluster_flags,
    command,
    escaped_text,
    model_flags,
    open_runner,
)
from inferloom_commands._bulk import run_bulk
from inferloom_commands._bulk_flags import BulkOptions, bulk_flags
from inferloom_commands._cluster_checks import check_cluster
from inferloom_commands._inputs import Item
from inferloom_commands._job import Job, Record
from inferloom_commands._prompts import prompt_flags
from inferloom_commands._tokens import truncate_flag

_LABEL_KEYS, _ENTITY_KEYS = ("label", "score", "labels"), ("entities",)


@attrs.frozen(kw_only=True)
class Labelling:
    """How texts get their labels."""

    pair: str | None
    top: int | None
    adapter: str | None
    truncate: bool

    def records(self, model: Model, items: Iterable[Item]) -> Iterator[Record | InferloomError]:
        options: dict[str, Any] = {"truncate": self.truncate, "adapter": self.adapter}
        if "tag" in model.info.jobs:
            texts = (item.text for item in items)
            for found in model.tag_each(texts, errors="return", **options):
                if isinstance(found, InferloomError):
                    yield found
                else:
                    yield {"entities": list(map(attrs.asdict, found))}
            return
        for labels in model.classify_each(map(self._input, items), errors="return", **options):
            if isinstance(labels, InferloomError):
                yield labels
            else:
                listed = list(map(attrs.asdict, labels[: self.top]))
                yield {**listed[0], "labels": listed}

    def _input(self, item: Item) -> str | tuple[str, str]:
        second = self.pair if item.pair is None else item.pair
        return item.text if second is None else (item.text, second)


_labelling_flags = bundle(
    "labelling",
    Labelling,
    click.option(
        "--pair", type=escaped_text, metavar="TEXT", help="A second text to go with every input."
    ),
    click.option("--top", type=click.IntRange(min=1), metavar="N", help="List only N labels."),
    adapter_flag,
    truncate_flag,
)


def build(registry: Registry) -> click.Command:
    @command(
        "classify",
        '-m distilbert/distilbert-base-uncased-finetuned-sst-2-english -p "A fine film."',
        "-m dslim/bert-base-NER --csv news.csv --field headline -o names.csv",
    )
    @prompt_flags("text")
    @_labelling_flags
    @click.option("--pair-field", metavar="KEY", help="The key or column of each second text.")
    @click.option("--json", "as_json", is_flag=True, help="Print JSON, even into NAME.csv.")
    @bulk_flags()
    @model_flags(lora=True)
    @cluster_flags(registry)
    def classify(
        model_options: ModelOptions,
        texts: list[str],
        bulk: BulkOptions,
        cluster: ClusterOptions | None,
        labelling: Labelling,
        pair_field: str | None,
        as_json: bool,
    ) -> None:
        """Print a JSON line with each text's labels, best first, or with its entities."""
        check_cluster(cluster, bulk, verbose_prompt=False)
        bulk.refuse_matrix()
        if pair_field == "":
            raise click.UsageError("--pair-field is empty. Give it the name of a key or a column.")
        if pair_field and (labelling.pair is not None or not (bulk.jsonl or bulk.csv)):
            raise click.UsageError("--pair-field needs --jsonl or --csv, and no --pair.")
        inputs = attrs.evolve(bulk.inputs(texts), pair_field=pair_field)
        labelling = attrs.evolve(labelling, adapter=model_options.adapter(labelling.adapter))
        with open_runner(model_options, registry, cluster) as runner:
            tags = "tag" in runner.info.jobs
            if tags and (pair_field or labelling.pair is not None or labelling.top):
                raise click.UsageError("This model finds entities, so it takes no pairs or --top.")
            keys = _ENTITY_KEYS if tags else _LABEL_KEYS
            # A blank line has no labels, and a model's guess at some would pass for a result.
            empty = dict.fromkeys(keys)
            run_bulk(
                Job(compute=labelling.records, failed=empty, blank=empty),
                inputs,
                bulk,
                runner,
                model_options=model_options,
                registry=registry,
                settings={"command": "classify", **attrs.asdict(labelling)},
                columns={key: key for key in keys} if bulk.wants_table(json_flag=as_json) else None,
            )

    return classify
