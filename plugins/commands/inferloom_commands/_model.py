"""The flags that choose and set up a model, and loading it with a bar for downloads."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import click

import inferloom
import inferloom_files as files
from inferloom.backend import CACHE_TYPES
from inferloom.errors import InvalidInput
from inferloom.loader import Progress
from inferloom.registry import Registry, discover
from inferloom_commands._flags import Flag, bundle, single
from inferloom_commands._output import progress_bar
from inferloom_commands._text import note_blank_ending

if TYPE_CHECKING:
    from tqdm import tqdm

_DEFAULT_HUB_TYPE = "Q4_K_M"

_OVERRIDE_TYPES: dict[str, Callable[[str], Any]] = {
    "int": int,
    "float": float,
    "bool": {"true": True, "false": False}.__getitem__,
    "str": str,
}


@attrs.frozen(kw_only=True)
class ModelOptions:
    """The arguments of `inferloom.load` that the command line gave."""

    source: str
    keywords: Mapping[str, Any]


def load_model(options: ModelOptions, registry: Registry, **keywords: Any) -> inferloom.Model:
    """Load the model. `keywords` are further arguments of `inferloom.load`."""
    with download_bar() as progress:
        return inferloom.load(
            options.source,
            progress=progress,
            plugins=registry.extras,
            **{**options.keywords, **keywords},
        )


@contextlib.contextmanager
def download_bar() -> Iterator[Progress]:
    """A `progress` callback that shows a bar for each task in turn."""
    bars: dict[str, tqdm[Any]] = {}

    def close() -> None:
        while bars:
            bars.popitem()[1].close()

    def progress(task: str, done: int, total: int) -> None:
        if task not in bars:
            close()
            bars[task] = progress_bar(
                desc=task, total=total, initial=done, unit="B", unit_scale=True, leave=False
            )
        bars[task].total = total
        bars[task].update(done - bars[task].n)

    try:
        yield progress
    finally:
        close()


def _each_model(
    model: Sequence[str], hf_repo: Sequence[str], **keywords: Any
) -> list[ModelOptions]:
    sources = [
        *model,
        *(f"{repo}:{_DEFAULT_HUB_TYPE}" if ":" not in repo else repo for repo in hf_repo),
    ]
    if not sources:
        raise click.UsageError(
            "There is no model. Give -m a GGUF file, a folder, or a hub id such as "
            "HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    return [ModelOptions(source=source, keywords=_given(**keywords)) for source in sources]


def _given(**keywords: Any) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if value is not None}


def _one_model(**values: Any) -> ModelOptions:
    first, *others = _each_model(**values)
    if others:
        raise click.UsageError("Give only one model, with either -m or -hf.")
    return first


def _overrides(
    context: click.Context, flag: click.Parameter, texts: Sequence[str]
) -> dict[str, Any] | None:
    overrides = {}
    # A comma starts a new entry only before KEY=TYPE:, so a string may hold commas.
    for entry in (entry for text in texts for entry in re.split(r",(?=[\w.-]+=\w+:)", text)):
        key, _, typed = entry.partition("=")
        try:
            kind, value = typed.split(":", 1)
            overrides[key] = _OVERRIDE_TYPES[kind](value)
        except (KeyError, ValueError):
            raise click.BadParameter(
                f"{entry!r} is not KEY=TYPE:VALUE with a type of int, float, bool or str, "
                "such as tokenizer.ggml.add_bos_token=bool:false."
            ) from None
    return overrides or None


def _template(chat_template_file: str | None) -> str | None:
    if (path := chat_template_file) is None:
        return None
    if not (text := files.read_text(path)).strip():
        raise InvalidInput(f"{path} is empty, so it is no chat template.")
    note_blank_ending(text, path)
    return text


def _unless_automatic(
    context: click.Context, flag: click.Parameter, number: int | None
) -> int | None:
    return number if number is not None and number > 0 else None


_flag = functools.partial(Flag, section="Model")


def _count(spellings: list[str], help: str, automatic: int = 1) -> Flag:
    """A count, where numbers from `automatic` up to 0 leave the choice to the model."""
    kind = click.IntRange(min=automatic)
    return _flag(spellings, type=kind, callback=_unless_automatic, metavar="N", help=help)


def _named(flag: str, metavar: str, help: str, names: Callable[[Registry], Iterable[str]]) -> Flag:
    """One of the names that plugins register, which a shell can complete."""

    def complete(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
        return [name for name in names(discover()) if name.lower().startswith(start.lower())]

    return _flag([flag], metavar=metavar, help=help, shell_complete=complete)


def _cache_type(letter: str, noun: str) -> Flag:
    return _flag(
        [f"-ct{letter}", f"--cache-type-{letter}"],
        type=click.Choice(CACHE_TYPES, case_sensitive=False),
        help=f"How the cache stores {noun}.  [default: f16]",
    )


_OVERRIDES = _flag(
    ["--override-kv", "overrides"],
    multiple=True,
    callback=_overrides,
    metavar="KEY=TYPE:VALUE",
    help="Replace a GGUF key; TYPE is int, float, bool or str. May be repeated.",
)
_SOURCE = (
    _flag(
        ["-m", "--model"],
        multiple=True,
        metavar="SOURCE",
        help="A GGUF file, a Hugging Face folder, a hub id, or hub-id:TYPE for a GGUF there.",
    ),
    _flag(
        ["-hf", "--hf-repo"],
        multiple=True,
        metavar="ID[:TYPE]",
        help=f"A GGUF on the hub. TYPE is {_DEFAULT_HUB_TYPE} unless given.",
    ),
    _OVERRIDES,
)
_QUANTIZE = _named(
    "--quantize",
    "TYPE",
    "Quantize at load, such as Q8_0 or Q4_0.",
    lambda found: found.quantizations,
)
_RUNNING = (
    _named(
        "--backend",
        "NAME",
        "What does the arithmetic.  [default: auto]",
        lambda found: found.backends,
    ),
    _flag(["-dev", "--device"], metavar="NAME", help="The backend's device, such as cuda:1."),
    _count(["-t", "--threads"], "CPU threads; -1 chooses.", automatic=-1),
    _count(["-c", "--ctx-size", "context"], "Tokens per sequence; 0 is the model's.", automatic=0),
    _count(["-np", "--parallel"], "The most sequences that run together.", automatic=-1),
    _count(["-ub", "--step-tokens", "step_tokens"], "The most tokens in one step."),
    _count(["--cache-tokens"], "The most tokens in the cache, over all sequences."),
    _cache_type("k", "keys"),
    _cache_type("v", "values"),
)

override_flag = single(_OVERRIDES)
chat_template_flag = bundle(
    "chat_template",
    _template,
    _flag(
        ["--chat-template-file"],
        metavar="FILE",
        help="A Jinja chat template in place of the model's own.",
    ),
)

# For a command that names its models itself: it gets `keywords` for `ModelOptions`.
running_flags = bundle("keywords", _given, _OVERRIDES, *_RUNNING)

# Each gives the command `model_options`; the last gives a list, those of -m first.
source_flags = bundle("model_options", _one_model, *_SOURCE)
checkpoint_flags = bundle("model_options", _one_model, *_SOURCE, _QUANTIZE)
model_flags = bundle("model_options", _one_model, *_SOURCE, _QUANTIZE, *_RUNNING)
many_model_flags = bundle("model_options", _each_model, *_SOURCE, _QUANTIZE, *_RUNNING)
