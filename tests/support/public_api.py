"""What is public: the names in the `__all__` of each module without an underscore, the members
of the classes among them, and every option, flag and route.

Run it as a script to add what is new to the snapshot. It never removes a line.
"""

import ast
import importlib
import inspect
import pkgutil
from pathlib import Path

import attrs
import click

import inferloom_server
from inferloom.registry import discover

ROOT = Path(__file__).parents[2]
SNAPSHOT = ROOT / "tests" / "project" / "public_surface.txt"


def source_modules():
    """The syntax tree of every module that the wheel carries, by its dotted name."""
    modules = {}
    for root in (ROOT / "core", *(ROOT / "plugins").iterdir()):
        for path in root.glob("inferloom*/**/*.py"):
            name = ".".join(path.relative_to(root).with_suffix("").parts)
            modules[name.removesuffix(".__init__")] = ast.parse(path.read_text(encoding="utf-8"))
    return modules


def is_private(module):
    return "._" in module


def public_names():
    """Each public module's `__all__`."""
    return {
        module: ast.literal_eval(statement.value)
        for module, tree in sorted(source_modules().items())
        for statement in tree.body
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "__all__"
        if not is_private(module)
    }


def parameters(path, function):
    """A line for each parameter, so that adding one changes no other line."""
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name != "self":
            keyword = parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD)
            line = f"{path}({'*' if keyword else place}: {parameter.name}"
            is_plain = isinstance(parameter.default, int | float | str | tuple | None)
            yield f"{line}={parameter.default!r})" if is_plain else f"{line})"


def members(path, kind):
    """Those that inferloom's own classes define, not what a library's base class brings."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("inferloom")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    for member in names | {*(attrs.fields_dict(kind) if attrs.has(kind) else ())}:
        if not member.startswith("_"):
            yield f"{path}.{member}"
            if inspect.isfunction(function := getattr(kind, member, None)):
                yield from parameters(f"{path}.{member}", function)


def python_surface():
    described = set()
    for module, names in public_names().items():
        for name in names:
            item, path = getattr(importlib.import_module(module), name), f"{module}.{name}"
            yield path
            if id(item) not in described:
                described.add(id(item))
                if inspect.isclass(item):
                    yield from members(path, item)
                elif inspect.isfunction(item):
                    yield from parameters(path, item)


def flags_and_options():
    registry = discover()
    for name, option in registry.options.items():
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
    return {*python_surface(), *flags_and_options(), *routes()}


def recorded():
    return set(SNAPSHOT.read_text().splitlines())


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(recorded() | surface())))
