"""The flags that choose a model and say how it runs."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import click

import inferloom_files as files
from inferloom.backend import CACHE_TYPES
from inferloom.errors import InvalidInput
from inferloom.registry import Registry, discover
from inferloom_command_kit._flags import Decorator, bundle, byte_count, section_option
from inferloom_command_kit._loading import ModelOptions
from inferloom_command_kit._text import note_blank_ending

_OVERRIDE_TYPES: dict[str, Callable[[str], Any]] = {
    "int": int,
    "float": float,
    "bool": {"true": True, "false": False}.__getitem__,
    "str": str,
}


def _each_model(
    model: Sequence[str], hf_repo: Sequence[str], adapters: Any = None, **keywords: Any
) -> list[ModelOptions]:
    sources = [
        *model,
        *(f"{repo}:GGUF" if ":" not in repo else repo for repo in hf_repo),
    ]
    if not sources:
        raise click.UsageError(
            "There is no model. Give -m a GGUF file, a folder, or a hub id such as "
            "HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    if adapters and len(sources) > 1:
        raise click.UsageError("--lora needs a single model, so that its base is certain.")
    if keywords.get("draft") and len(sources) > 1:
        raise click.UsageError("-md needs a single model, so that its target is certain.")
    given = _given(adapters=adapters, **keywords)
    return [ModelOptions(source=source, keywords=given) for source in sources]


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


def _adapters(
    context: click.Context, flag: click.Parameter, texts: Sequence[str]
) -> dict[str, str] | None:
    adapters: dict[str, str] = {}
    for text in texts:
        name, equals, source = text.partition("=")
        if is_path := files.existing_path(text):
            name, source = is_path.absolute().name.removesuffix(".gguf"), text
        elif not equals:
            source = text
        if name in adapters:
            raise click.BadParameter(f"Two adapters are named {name!r}. Use NAME=SOURCE.")
        adapters[name] = source
    return adapters or None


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


_option = section_option("Model")


def _count(names: list[str], help: str, automatic: int = 1) -> Decorator:
    """A positive count. The numbers from `automatic` to 0 mean that the default applies."""
    kind = click.IntRange(min=automatic)
    return _option(*names, type=kind, callback=_unless_automatic, metavar="N", help=help)


def _named(
    flag: str, metavar: str, help: str, names: Callable[[Registry], Iterable[str]]
) -> Decorator:
    """A flag whose value is a name that a plugin registers. A shell can complete it."""

    def complete(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
        return [name for name in names(discover()) if name.lower().startswith(start.lower())]

    return _option(flag, metavar=metavar, help=help, shell_complete=complete)


def _cache_type(letter: str, noun: str) -> Decorator:
    return _option(
        f"-ct{letter}",
        f"--cache-type-{letter}",
        type=click.Choice(CACHE_TYPES, case_sensitive=False),
        help=f"How the KV cache stores {noun}.  [default: f16]",
    )


override_flag: Decorator = _option(
    "--override-kv",
    "overrides",
    multiple=True,
    callback=_overrides,
    metavar="KEY=TYPE:VALUE",
    help="Replace a GGUF key; TYPE is int, float, bool or str. May be repeated.",
)
revision_flag: Decorator = _option(
    "--revision", metavar="REF", help="The commit, branch or tag of a hub model.  [default: main]"
)
_SOURCE = (
    _option(
        "-m",
        "--model",
        multiple=True,
        metavar="SOURCE",
        help="A GGUF file, a Hugging Face folder, a hub id, or hub-id:TYPE for a GGUF there.",
    ),
    _option(
        "-hf",
        "--hf-repo",
        multiple=True,
        metavar="ID[:TYPE]",
        help="A GGUF on the hub. Without TYPE: Q4_K_M, or else Q8_0, or else the first.",
    ),
    revision_flag,
    override_flag,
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
    _option("-dev", "--device", metavar="NAME", help="The backend's device, such as cuda:1."),
    _count(["-t", "--threads"], "CPU threads; -1 chooses.", automatic=-1),
    _count(["-c", "--ctx-size", "context"], "Tokens per sequence; 0 is the model's.", automatic=0),
    _count(["-np", "--parallel"], "The most sequences that run together.", automatic=-1),
    _count(["-ub", "--step-tokens", "step_tokens"], "The most tokens in one step."),
    _count(["--cache-tokens"], "The most tokens in the KV cache, over all sequences."),
    _cache_type("k", "keys"),
    _cache_type("v", "values"),
    _option(
        "--mapped",
        is_flag=True,
        default=None,
        help="Leave the weights on disk: a quick start, shared memory, and room for larger models.",
    ),
)
_CACHE_DIR = (
    _option("--cache-dir", metavar="FOLDER", help="Keep prompts' KV cache here, for later runs."),
    _option(
        "--cache-dir-size",
        type=byte_count,
        metavar="BYTES",
        help="The most that --cache-dir may take.  [default: 10G]",
    ),
)
_DRAFT = (
    _option(
        "-md",
        "--model-draft",
        "draft",
        metavar="SOURCE",
        help="What guesses tokens: a smaller model, mtp for the model's own head, or a plugin's.",
    ),
    _option("--draft-quantize", metavar="TYPE", help="Quantize the draft model at load."),
)

_LORA = _option(
    "--lora",
    "adapters",
    multiple=True,
    callback=_adapters,
    metavar="[NAME=]SOURCE",
    help="A LoRA adapter: a peft folder, a GGUF file or a hub id. May be repeated.",
)
adapter_flag: Decorator = _option(
    "--adapter", metavar="NAME", help="Which adapter to apply.  [default: a single --lora]"
)

chat_template_flag: Decorator = bundle(
    "chat_template",
    _template,
    _option(
        "--chat-template-file",
        option="chat_template",
        metavar="FILE",
        help="A Jinja chat template in place of the model's own.",
    ),
)

# For a command that names its models itself: it gets `keywords` for `ModelOptions`.
running_flags: Decorator = bundle("keywords", _given, revision_flag, override_flag, *_RUNNING)


def model_flags(
    *,
    quantize: bool = True,
    running: bool = True,
    cache_dir: bool = False,
    lora: bool = False,
    draft: bool = False,
    many: bool = False,
) -> Decorator:
    """Add `-m` and its companions. The command gets `model_options`, a list of them if `many`.

    `quantize` adds `--quantize`, and `running` the flags about the backend and the KV cache.
    `cache_dir` is for commands that generate, since only their prompts are kept on disk.
    `lora` is for those that pass on `model_options.adapter(...)`. `draft` adds `-md`.
    """
    flags = list(_SOURCE)
    if quantize:
        flags.append(_QUANTIZE)
    if running:
        flags += _RUNNING
    if cache_dir:
        flags += _CACHE_DIR
    if lora:
        flags.append(_LORA)
    if draft:
        flags += _DRAFT
    return bundle("model_options", _each_model if many else _one_model, *flags)
