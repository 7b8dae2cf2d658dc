"""The `plugins` command."""

import textwrap
from collections.abc import Iterator
from typing import Any

import click

from inferloom.registry import Catalog, Plugin, Registry
from inferloom_command_kit import command, json_flag, print_json, print_line

_WIDTH = 100


def build(registry: Registry) -> click.Command:
    @command("plugins", "--plugin my_sampler.py")
    @json_flag
    def plugins(as_json: bool) -> None:
        """List the plugins, what each provides, and why any of it cannot be used."""
        for plugin in registry.plugins:
            report = _report(plugin, registry)
            if as_json:
                print_json(report)
                continue
            print_line(f"{plugin.name} ({plugin.origin})")
            for line in _lines(report, registry):
                print_line(
                    textwrap.fill(line, _WIDTH, initial_indent="  ", subsequent_indent=" " * 4)
                )

    return plugins


def _report(plugin: Plugin, registry: Registry) -> dict[str, Any]:
    provides: dict[str, list[str]] = {}
    replaced: dict[str, dict[str, str]] = {}
    problems = []
    for catalog in (value for value in vars(registry).values() if isinstance(value, Catalog)):
        for name in catalog:
            winner, *others = claimants = catalog.claimants(name)
            if not any(claimant is plugin for claimant in claimants):
                continue
            provides.setdefault(catalog.noun, []).append(name)
            if plugin.precedence < winner.precedence:
                replaced.setdefault(catalog.noun, {})[name] = winner.name
            elif others and others[0].precedence == winner.precedence:
                problems.append(f"The {catalog.noun} {name!r} is claimed more than once.")
            elif catalog is registry.backends and (reason := catalog[name].unavailable()):
                problems.append(f"The backend {name!r} cannot run here: {reason}")
    return {
        "name": plugin.name,
        "origin": plugin.origin,
        "provides": provides,
        "replaced": replaced,
        "error": plugin.error,
        "problems": problems,
    }


def _lines(report: dict[str, Any], registry: Registry) -> Iterator[str]:
    origins = {plugin.name: plugin.origin for plugin in registry.plugins}
    for noun, names in report["provides"].items():
        yield f"{noun}: {', '.join(names)}"
    for noun, winners in report["replaced"].items():
        for name, winner in winners.items():
            yield f"The {noun} {name!r} is replaced by {winner} ({origins[winner]})."
    if report["error"] is not None:
        yield f"FAILED to load: {report['error']}"
    yield from report["problems"]
