"""Contracts for import-linter: the borders between the core and the plugins, and no cycles."""

import graphlib
from pathlib import Path

from importlinter import Contract, ContractCheck, output

CORE = "inferloom"


class Borders(Contract):
    def check(self, graph, verbose):
        problems = [
            f"{folder.name} is missing from root_packages"
            for folder in Path("plugins").glob("*/inferloom_*")
            if folder.name not in graph.modules
        ]
        for importer in sorted(graph.modules):
            for imported in sorted(graph.find_modules_directly_imported_by(importer)):
                if rule := _broken_rule(importer.split("."), imported.split(".")):
                    problems.append(f"{importer} imports {imported}: {rule}")
        return ContractCheck(kept=not problems, metadata={"problems": problems})

    def render_broken_contract(self, check):
        for problem in check.metadata["problems"]:
            output.print_error(problem)


class NoCycles(Contract):
    """No module imports itself through others, even lazily or under TYPE_CHECKING.

    The stock `acyclic_siblings` takes a folder for one module, so it would refuse a public module
    that exports a name from a private folder in which some other file imports it.
    """

    def check(self, graph, verbose):
        imports = {module: _python_imports(graph, module) for module in sorted(graph.modules)}
        try:
            graphlib.TopologicalSorter(imports).prepare()
        except graphlib.CycleError as error:
            return ContractCheck(kept=False, metadata={"cycle": error.args[1][::-1]})
        return ContractCheck(kept=True)

    def render_broken_contract(self, check):
        output.print_error(" imports ".join(check.metadata["cycle"]))


def _python_imports(graph, importer):
    """The graph has no C extensions, and shows an import of one as an import of its package."""
    return [
        imported
        for imported in sorted(graph.find_modules_directly_imported_by(importer))
        if not all(
            _takes_only_modules(graph, imported, detail["line_contents"])
            for detail in graph.get_import_details(importer=importer, imported=imported)
        )
    ]


def _takes_only_modules(graph, package, line):
    names = line.removeprefix(f"from {package} import ").split(", ")
    return all(name == "_native" or f"{package}.{name}" in graph.modules for name in names)


def _broken_rule(importer, imported):
    if importer[0] == imported[0]:
        return None
    if importer[0] == CORE:
        return "the core imports no plugin"
    if imported[0] == CORE:
        is_private = any(part.startswith("_") for part in imported)
        return "a plugin imports only the core's public modules" if is_private else None
    return "a plugin uses another only through its top level" if len(imported) > 1 else None
