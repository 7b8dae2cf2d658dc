"""Checks a call against what the installed CuPy declares for it."""

import functools
import inspect
import re

_C_TYPES = {
    "int": lambda value: type(value) is int and -(2**31) <= value < 2**31,
    "size_t": lambda value: type(value) is int and 0 <= value < 2**64,
    "intptr_t": lambda value: type(value) is int and 0 <= value < 2**63,
    "ptrdiff_t": lambda value: type(value) is int,
    "str": lambda value: isinstance(value, str),
    "tuple": lambda value: isinstance(value, tuple),
}


def check_call(real, arguments, keywords):
    signature, c_types = _declaration(real)
    for name, value in signature.bind(*arguments, **keywords).arguments.items():
        if (c_type := c_types.get(name)) in _C_TYPES and not _C_TYPES[c_type](value):
            raise TypeError(f"{real.__name__} takes {c_type} {name}, not {value!r:.80}")


def parameter_names(real):
    return list(_declaration(real)[0].parameters)


@functools.cache
def _declaration(real):
    """Compiled functions have their signature, with C types, only at the head of the docstring."""
    declared = re.match(r"[\w.]+\((.*?)\)( -> .*)?$", (real.__doc__ or "").partition("\n")[0])
    if not declared:
        return inspect.signature(real), {}
    parameters, c_types = [], {}
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    for text in filter(None, declared[1].split(", ")):
        if text == "*":
            kind = inspect.Parameter.KEYWORD_ONLY
        elif not text.startswith("*"):
            head, has_default, _ = text.partition("=")
            c_type, _, name = head.strip().rpartition(" ")
            c_types[name] = c_type
            default = None if has_default else inspect.Parameter.empty
            parameters.append(inspect.Parameter(name, kind, default=default))
    return inspect.Signature(parameters), c_types
