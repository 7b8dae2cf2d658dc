"""The `verify` command."""

import attrs
import click

from inferloom import InferloomError, testing
from inferloom.registry import Registry
from inferloom.sources import open_checkpoint
from inferloom_command_kit import (
    command,
    download_bar,
    json_flag,
    print_json,
    print_line,
    revision_flag,
)

_MARKS = {True: "ok", False: "FAILED", None: "not run"}


def build(registry: Registry) -> click.Command:
    @command(
        "verify",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "model-f16.gguf --reference ./folder --plugin my_model.py",
    )
    @click.argument("sources", metavar="MODEL", nargs=-1)
    @click.option("-m", "--model", multiple=True, metavar="SOURCE", help="The same as MODEL.")
    @click.option("--reference", metavar="SOURCE", help="The folder or hub id behind a GGUF file.")
    @click.option("-t", "--threads", type=click.IntRange(min=1), metavar="N", help="CPU threads.")
    @revision_flag
    @json_flag
    def verify(
        sources: tuple[str, ...],
        model: tuple[str, ...],
        reference: str | None,
        threads: int | None,
        revision: str | None,
        as_json: bool,
    ) -> None:
        """Run a model beside transformers and name the first op at which they diverge.

        Then check its tokenizer, batching and each installed backend.
        """
        if len(given := (*sources, *model)) != 1:
            raise click.UsageError("Give one model.")
        with download_bar() as progress:
            checkpoint = open_checkpoint(given[0], registry, revision=revision, progress=progress)
            original = reference and open_checkpoint(reference, registry, progress=progress)
        failed = []
        for finding in testing.findings(
            checkpoint, reference=original, threads=threads, plugins=registry.extras
        ):
            if as_json:
                print_json(attrs.asdict(finding))
            else:
                print_line(f"{_MARKS[finding.passed]:8}{finding.check:15}{finding.detail}")
            if finding.passed is False:
                failed.append(finding.check)
        if failed:
            raise InferloomError(f"{checkpoint.source} failed these checks: {', '.join(failed)}.")

    return verify
