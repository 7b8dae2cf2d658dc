"""The `serve` command. Its `--help` works without the packages of the `server` extra."""

import functools
import importlib.util
from typing import Any

import attrs
import click
from click.core import ParameterSource

from inferloom import InferloomError
from inferloom.chat import CHATML
from inferloom.errors import install_hint
from inferloom.registry import Registry
from inferloom_command_kit import (
    ClusterOptions,
    ModelOptions,
    chat_template_flag,
    cluster_flags,
    command,
    generation_flags,
    model_flags,
    note,
)
from inferloom_server._flags import settings_flags
from inferloom_server._llama_server import accept_llama_servers_set_up
from inferloom_server._settings import ROUTE_OPTIONS, Settings

_NEEDED = ("fastapi", "uvicorn", "prometheus_client")


def build(registry: Registry) -> click.Command:
    @command(
        "serve",
        "-m HuggingFaceTB/SmolLM2-135M-Instruct",
        "-m google-t5/t5-small -m sentence-transformers/all-MiniLM-L6-v2 -a t5 -a minilm",
    )
    @generation_flags(registry)
    @click.option("--host", default="127.0.0.1", show_default=True, help="0.0.0.0 is everyone.")
    @click.option(
        "--port",
        type=click.IntRange(0, 65535),
        default=8080,
        show_default=True,
        help="0 takes any that is free.",
    )
    @click.option(
        "-a",
        "--alias",
        "aliases",
        multiple=True,
        metavar="NAME",
        help="What requests call a model. Repeat it for each -m or -hf, in the same order.",
    )
    @settings_flags
    @click.option(
        "--drain-timeout",
        type=click.IntRange(0, 86_400),
        default=25,
        show_default=True,
        metavar="SECONDS",
        help="How long running requests may take after SIGTERM or Ctrl-C.",
    )
    @click.option(
        "-rea",
        "--reasoning",
        type=click.Choice(["on", "off", "auto"]),
        help="Whether models think, unless a request says.  [default: as their templates do]",
    )
    @click.option(
        "--chat-template", "template_text", metavar="JINJA", help="A template, or chatml."
    )
    @model_flags(cache_dir=True, draft=True, lora=True, many=True)
    @chat_template_flag
    @cluster_flags(registry)
    def serve(
        model_options: list[ModelOptions],
        aliases: tuple[str, ...],
        chat_template: str | None,
        template_text: str | None,
        reasoning: str | None,
        options: dict[str, Any],
        settings: Settings,
        cluster: ClusterOptions | None,
        host: str,
        port: int,
        drain_timeout: int,
    ) -> None:
        """Serve models with OpenAI's, Anthropic's and llama-server's routes, and a page at /.

        Generation flags set the defaults of requests.
        """
        if unused := [name.replace("_", "-") for name in ROUTE_OPTIONS if name in options]:
            raise click.UsageError(f"--{unused[0]} sets no default: each request asks for its own.")
        if unused := [name for name in options if registry.options[name].only_for == "generate"]:
            raise click.UsageError(f"{unused[0]} has no default: each request brings its own.")
        if missing := [name for name in _NEEDED if importlib.util.find_spec(name) is None]:
            raise InferloomError(f"The server needs {missing[0]}. {install_hint('server')}")
        from inferloom_server import _models, _on_cluster, _running

        if cluster is not None and _is_given("timeout"):
            note(
                f"With --{cluster.kind.name} the cluster's proxy holds the connections, so "
                "--timeout does not cut off a client that is slow to send headers or to read."
            )
        if template_text is not None:
            chat_template = _named_template(template_text, chat_template)
        if reasoning in ("on", "off"):
            switch = {"enable_thinking": reasoning == "on"}
            options["template_variables"] = options.get("template_variables", {}) | switch
        with_template = [
            attrs.evolve(each, keywords={**each.keywords, "chat_template": chat_template})
            for each in model_options
        ]
        models = _models.named(with_template, aliases)
        settings = attrs.evolve(settings, defaults=options)
        run = _running.run if cluster is None else functools.partial(_on_cluster.run, cluster)
        run(models, settings, registry, host=host, port=port, drain_timeout=drain_timeout)

    return accept_llama_servers_set_up(serve)


def _is_given(flag: str) -> bool:
    return click.get_current_context().get_parameter_source(flag) is not ParameterSource.DEFAULT


def _named_template(text: str, from_file: str | None) -> str:
    if from_file is not None:
        raise click.UsageError("Give either --chat-template or --chat-template-file, not both.")
    if text != "chatml" and "{{" not in text:
        raise click.UsageError(
            f"--chat-template takes Jinja source or chatml, not {text!r:.40}. Leave it out to use "
            "the model's own, or give that template's file to --chat-template-file."
        )
    return CHATML if text == "chatml" else text
