"""An import-linter contract for the borders between the core and the plugins."""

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


def _broken_rule(importer, imported):
    if importer[0] == imported[0]:
        return None
    if importer[0] == CORE:
        return "the core imports no plugin"
    if imported[0] == CORE:
        is_private = any(part.startswith("_") for part in imported)
        return "a plugin imports only the core's public modules" if is_private else None
    return "a plugin uses another only through its top level" if len(imported) > 1 else None
