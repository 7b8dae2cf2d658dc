"""Whatever the manual documents keeps working, so the snapshot beside this file only ever grows.

After adding to the surface, run this file as a script to write the snapshot again.
"""

import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import attrs
import click

import inferloom_server
from inferloom.generation import declared_options
from inferloom.registry import discover

SNAPSHOT = Path(__file__).with_name("public_surface.txt")
ROOT = Path(__file__).parents[2]
MODULES = (
    "inferloom",
    "inferloom.backend",
    "inferloom.command",
    "inferloom.errors",
    "inferloom.hookspecs",
    "inferloom.loader",
    "inferloom.ops",
    "inferloom.results",
    "inferloom.sampling",
    "inferloom.tensor",
    "inferloom.testing",
    "inferloom_grammar",
    "inferloom_perplexity",
)
# Private members whose names stand in the manual only as words with another meaning.
LOOK_ALIKES = {
    "inferloom.Model.chat_template",
    "inferloom.Outputs.jobs",
    "inferloom.TokenizerKind.open",
    "inferloom.backend.Program.arithmetic_rates",
    "inferloom.backend.Program.profile",
    "inferloom.backend.Program.read_bandwidth",
}


def documented_words():
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    return set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))))


def parameters(name, function):
    """A line for each parameter, so that adding one changes no other line."""
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name != "self":
            keyword = parameter.kind is parameter.KEYWORD_ONLY
            line = f"{name}({'*' if keyword else place}: {parameter.name}"
            is_plain = isinstance(parameter.default, int | float | str | tuple | None)
            yield f"{line}={parameter.default!r})" if is_plain else f"{line})"


def members(name, kind, words):
    fields = attrs.fields_dict(kind) if attrs.has(kind) else {}
    for member in {*dir(kind), *fields, *inspect.get_annotations(kind)} & words:
        is_private = member.startswith("_") or f"{name}.{member}" in LOOK_ALIKES
        if not is_private and not hasattr(Exception, member):
            yield f"{name}.{member}"
            if inspect.isfunction(function := getattr(kind, member, None)):
                yield from parameters(f"{name}.{member}", function)


def python_names():
    words, described = documented_words(), set()
    for module in map(importlib.import_module, MODULES):
        for name in sorted(words & {*getattr(module, "__all__", vars(module))}):
            item, path = getattr(module, name), f"{module.__name__}.{name}"
            is_own = hasattr(module, "__all__") or inspect.getmodule(item) is module
            if not callable(item) or not is_own:
                continue
            yield path
            if id(item) not in described:
                described.add(id(item))
                if inspect.isclass(item):
                    yield from members(path, item, words)
                elif inspect.isfunction(item):
                    yield from parameters(path, item)


def flags_and_options():
    registry = discover()
    for name, option in declared_options(registry).items():
        yield f"option {name}={option.default!r}"
    for name, command in registry.commands.items():
        for flag in command.build(registry).params:
            if isinstance(flag, click.Option) and not flag.hidden:
                yield from (f"inferloom {name} {each}" for each in flag.opts + flag.secondary_opts)


def routes():
    for module in pkgutil.iter_modules(inferloom_server.__path__, "inferloom_server."):
        router = getattr(importlib.import_module(module.name), "router", None)
        for route in router.routes if router else ():
            yield from (f"{method} {route.path}" for method in route.methods)


def surface():
    return {*python_names(), *flags_and_options(), *routes()}


def test_the_snapshot_holds_the_public_surface():
    recorded, present = set(SNAPSHOT.read_text().splitlines()), surface()

    assert sorted(recorded - present) == [], "these are promised to users and may not change"
    assert sorted(present - recorded) == [], f"new promises: record them with `python {__file__}`"


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(surface())))
