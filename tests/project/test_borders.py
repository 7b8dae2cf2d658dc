"""Built-ins have no doors that outsiders lack: between packages, only public names are used."""

import ast

from support import public_api

MODULES = public_api.source_modules()
PUBLIC = public_api.public_names()


def package_of(module):
    return module.partition(".")[0]


def foreign_names(importer):
    """Yield each (module, name) that a module takes from another of inferloom's packages."""
    nodes = list(ast.walk(MODULES[importer]))
    aliases = {}
    for node in nodes:
        if isinstance(node, ast.Import):
            aliases |= {each.asname or each.name: each.name for each in node.names}
        elif isinstance(node, ast.ImportFrom):
            for each in node.names:
                if (path := f"{node.module}.{each.name}") in MODULES:
                    aliases[each.asname or each.name] = path
                else:
                    yield node.module, each.name
    for node in nodes:
        if isinstance(node, ast.Attribute) and (module := aliases.get(ast.unparse(node.value))):
            yield module, node.attr


def crossings():
    return {
        (importer, module, name)
        for importer in MODULES
        for module, name in foreign_names(importer)
        if module in MODULES and package_of(module) != package_of(importer)
        if f"{module}.{name}" not in MODULES
    }


def test_packages_use_only_each_others_public_names():
    used = crossings()
    private = [
        f"{importer} uses {module}.{name}"
        for importer, module, name in sorted(used)
        if name not in PUBLIC.get(module, ())
    ]

    assert ("inferloom_numpy", "inferloom", "hookimpl") in used
    assert private == []


def test_a_module_within_a_package_is_private_or_says_what_is_public():
    unmarked = [name for name in MODULES if "." in name and not public_api.is_private(name)]

    assert [name for name in unmarked if name not in PUBLIC] == []
