"""The `plugins` command."""

import textwrap
from typing import Any

import click

from inferloom.registry import Catalog, Plugin, Registry
from inferloom_commands._flags import command, json_flag
from inferloom_commands._output import print_json, print_line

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
            lines = [f"{noun}: {', '.join(names)}" for noun, names in report["provides"].items()]
            lines += [f"FAILED to load: {plugin.error}"] * (plugin.error is not None)
            for line in lines + report["problems"]:
                print_line(
                    textwrap.fill(line, _WIDTH, initial_indent="  ", subsequent_indent=" " * 4)
                )

    return plugins


def _report(plugin: Plugin, registry: Registry) -> dict[str, Any]:
    provides: dict[str, list[str]] = {}
    problems = []
    own = set(map(id, plugin.records))
    for catalog in (value for value in vars(registry).values() if isinstance(value, Catalog)):
        claims = catalog.claims()
        names = [record.name for record in claims]
        for record in (record for record in claims if id(record) in own):
            provides.setdefault(catalog.noun, []).append(record.name)
            if names.count(record.name) > 1:
                problems.append(f"The {catalog.noun} {record.name!r} is claimed more than once.")
            if catalog is registry.backends and (reason := record.unavailable()):
                problems.append(f"The backend {record.name!r} cannot run here: {reason}")
    return {
        "name": plugin.name,
        "origin": plugin.origin,
        "provides": provides,
        "error": plugin.error,
        "problems": problems,
    }
