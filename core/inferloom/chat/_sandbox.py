"""Jinja as transformers sets it up for chat, with every operation traced and held to a budget.

This relies on Jinja's internals (`concat`, `wrap_str_format`, `_loop_vars` and the code that it
generates), so check those before raising the bound on `jinja2` in pyproject.toml.
"""

import datetime
import functools
import itertools
import json
import operator
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment, safe_range
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from inferloom.chat import _own_text as own_text
from inferloom.chat._limits import ITEM_SIZE, MAX_NAMES, MAX_PARTS, OverLimit, budget

# Left out are the filters for HTML, and those whose cost `Budget.check_operation` does not know.
_TEXT_FILTERS = {"capitalize", "indent", "lower", "replace", "string", "title", "trim", "upper"}
_ITEM_FILTERS = {
    *("dictsort", "groupby", "items", "list", "map", "max", "min", "reject", "rejectattr"),
    *("reverse", "select", "selectattr", "sort", "unique"),
}
_OTHER_FILTERS = {"abs", "count", "d", "default", "first", "float", "int", "last", "length"}
_TEXT_METHODS = {
    *("capitalize", "count", "endswith", "find", "format", "index", "isalnum", "isalpha"),
    *("isdigit", "islower", "isspace", "isupper", "lower", "lstrip", "partition", "removeprefix"),
    *("removesuffix", "replace", "rfind", "rpartition", "rsplit", "rstrip", "split", "splitlines"),
    *("startswith", "strip", "title", "upper"),
}
_CONTAINER_METHODS = {"copy", "count", "get", "index", "items", "keys", "values"}
_MAX_FORMAT_CHARACTERS = 200


class Refusal(Exception):
    """The template called `raise_exception`."""


def compile_template(source: str) -> jinja2.Template:
    sandbox = _sandbox()
    if len(source) > MAX_PARTS:  # parsing is five times as slow as lexing
        _check_parts(_sure_parts(sandbox.lex(source)))
    tree = sandbox.parse(source)
    parts = list(tree.find_all(nodes.Node))
    _check_parts(parts)
    if len({part.name for part in parts if isinstance(part, nodes.Name | nodes.Macro)}) > MAX_NAMES:
        raise OverLimit(f"has over {MAX_NAMES} names")
    return sandbox.from_string(_Instrumenter().visit(tree).set_environment(sandbox))


def _check_parts(parts: Iterable[object]) -> None:
    for _ in itertools.islice(parts, MAX_PARTS, None):
        raise OverLimit(f"has over {MAX_PARTS:,} parts")


def _sure_parts(tokens: Iterable[tuple[int, str, str]]) -> Iterator[str]:
    """The lexer's tokens that each become a node: numbers, some operators, and names as values."""
    value_is_next = False
    for _, kind, text in tokens:
        is_operator = kind == "operator"
        is_value = kind in ("integer", "float") or (kind == "name" and value_is_next)
        if is_value or (is_operator and text in ".|+-"):
            yield text
        if kind != "whitespace":
            value_is_next = kind == "variable_begin" or (is_operator and text in "+-*,[(")


class _Instrumenter(NodeTransformer):
    """Wraps in our filters the operations that Jinja would compile to plain, unchecked Python.

    The filters' names hold a space, so that they clash with none of Jinja's.
    """

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        match node:
            case nodes.Include() | nodes.Import() | nodes.FromImport() | nodes.Extends():
                raise jinja2.TemplateSyntaxError("it may not read other files", node.lineno)
            case nodes.Block(scoped=True):  # its compiled code would list every variable
                raise jinja2.TemplateSyntaxError("a block may not be scoped", node.lineno)
            case nodes.Name(ctx="load"):  # each use of a large value can take milliseconds
                return _apply_filter("in time", node)
            case nodes.Const(value=str() as text) | nodes.TemplateData(data=text):
                return _apply_filter("own text", nodes.Const(text))
            case nodes.Concat():
                return _apply_filter("joined text", nodes.List(node.nodes))
            case nodes.Output():
                node.nodes = [_apply_filter("as text", child) for child in node.nodes]
            case nodes.For():
                node.body.insert(0, nodes.ExprStmt(_apply_filter("in time", nodes.Const(None))))
                node.test = node.test and _apply_filter("in time", node.test)
            case (
                nodes.List()
                | nodes.Dict()
                | nodes.Compare()
                | nodes.Tuple(ctx="load")
                | nodes.Getitem(arg=nodes.Slice())
            ):
                return _apply_filter("in budget", node)
        return node


def _apply_filter(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno or 1)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012 (as Jinja declares it)

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # its content can change after it was measured


class _StockJinja(ImmutableSandboxedEnvironment):
    """Runs Jinja's own filters and tests, for `_checked_filter` and `_checked_test`."""

    def getitem(self, obj: Any, argument: Any) -> Any:
        """`sort` and its like call this for every item, and then copy and compare the keys."""
        key = _check_time(super().getitem(obj, argument))
        budget().charge_size(budget().size(key))
        return key


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops: ClassVar[frozenset[str]] = frozenset(  # type: ignore[misc]
        {"+", "-", "*", "**", "%"}
    )

    @staticmethod
    def concat(parts: Iterable[Any]) -> str:
        texts = list(budget().within_limits(map(str, parts)))
        return budget().charge(own_text.join(texts))

    def wrap_str_format(self, value: Any) -> None:
        """Turn Jinja's wrapper off: `Budget.check_operation` checks format strings instead."""

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "+" and isinstance(left, str) and isinstance(right, str):
            return self.concat([left, right])
        if isinstance(left, str):
            return _run_on_text(operator, self.binop_table[operator], left, right)
        budget().check_operation(operator, left, [right], {})
        return budget().charge(self.binop_table[operator](left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget().check_size(budget().size(args) + budget().size(_without_jinja_internals(kwargs)))
        owner, name = None, ""
        if isinstance(function, types.BuiltinMethodType | types.MethodType):
            owner, name = function.__self__, function.__name__
        if isinstance(owner, str) and name == "join":
            (items,) = args
            return _join(items, owner)
        if isinstance(owner, str) and name in _TEXT_METHODS:
            method = getattr(str, name)
            return _run_on_text(name, method, owner, *args, **_without_jinja_internals(kwargs))
        if not (
            isinstance(function, Macro | LoopContext | jinja2.Undefined)
            or isinstance(owner, LoopContext)
            or (isinstance(owner, dict | list | tuple) and name in _CONTAINER_METHODS)
            or any(function is known for known in self.globals.values())
        ):
            raise SecurityError(f"calling {name or type(function).__name__!r} is not allowed")
        if function in (dict, _Namespace):  # keys with colliding hashes are slow to add
            args = tuple(
                arg if isinstance(arg, dict) else budget().within_limits(arg) for arg in args
            )
        return budget().charge(context.call(function, *args, **kwargs))


def _check_time(value: Any) -> Any:
    budget().check_time()
    return value


def _without_jinja_internals(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")}


def _run_on_text(name: str, operation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    def checked(subject: Any, /, *given: Any, **named: Any) -> Any:
        budget().check_operation(name, subject, given, named)
        return budget().charge(operation(subject, *given, **named))

    return own_text.traced(checked, *args, **kwargs)


def _join(items: Iterable[Any], d: Any = "", attribute: str | None = None) -> str:
    def parts() -> Iterator[Any]:
        for index, item in enumerate(items):
            if index:
                yield d
            yield item if attribute is None else _sandbox().getitem(item, attribute)

    return _Sandbox.concat(parts())


def _format(template: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _run_on_text("%", operator.mod, str(template), kwargs or args)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own, this escapes no HTML and keeps the order of keys."""
    if len(str(indent)) > 2 and indent is not None:
        raise SecurityError("tojson indents by 99 at most")
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    chunks, size = [], 0
    for chunk in encoder.iterencode(value):
        size += len(chunk)
        budget().check_size(size)
        chunks.append(chunk)
    return budget().charge("".join(chunks))


def _raise_exception(message: Any) -> NoReturn:
    raise Refusal(str(message))


def _strftime_now(pattern: str) -> str:
    if len(pattern) > _MAX_FORMAT_CHARACTERS:
        raise SecurityError(f"a date format has {_MAX_FORMAT_CHARACTERS} characters at most")
    return datetime.datetime.now().strftime(pattern)


def _at_run_time(function: Callable[..., Any]) -> Callable[..., Any]:
    # Jinja folds constant filter calls while it compiles, when there is no budget yet. It never
    # folds a filter that takes the context.
    return jinja2.pass_context(lambda context, /, *args, **kwargs: function(*args, **kwargs))


def _checked_filter(stock: jinja2.Environment, name: str) -> Callable[..., Any]:
    @jinja2.pass_context
    def run(context: Context, subject: Any, /, *args: Any, **kwargs: Any) -> Any:
        def operation(value: Any, /, *given: Any, **named: Any) -> Any:
            return stock.call_filter(name, value, given, named, context=context)

        if name in _TEXT_FILTERS:
            return _run_on_text(name, operation, subject, *args, **kwargs)
        if name in _ITEM_FILTERS and isinstance(subject, str):
            budget().check_size(ITEM_SIZE * len(subject))
        if name == "groupby":  # it copies its default for every item
            subject = list(subject)
            budget().charge_size(len(subject) * budget().size([*args, *kwargs.values()]))
        result = operation(subject, *args, **kwargs)
        is_lazy = isinstance(result, Iterator)
        return budget().within_limits(result) if is_lazy else budget().charge(result)

    return run


def _checked_test(stock: jinja2.Environment, name: str) -> Callable[..., Any]:
    @jinja2.pass_context
    def run(context: Context, subject: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget().check_time()
        if name in ("odd", "even", "divisibleby") and isinstance(subject, str):
            raise TypeError(f"only a number can be {name}")  # `%` would format the string
        return stock.call_test(name, subject, args, kwargs, context=context)

    return run


@functools.cache
def _sandbox() -> _Sandbox:
    sandbox = _Sandbox(
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,
        extensions=[_GenerationTag, loopcontrols],
    )
    stock = _StockJinja()
    ours: dict[str, Callable[..., Any]] = {
        "own text": own_text.own,
        "joined text": sandbox.concat,
        "as text": lambda value: budget().charge(str(value)),
        "in budget": lambda value: budget().charge(value),
        "in time": _check_time,
        "format": _format,
        "join": _join,
        "safe": str,
        "tojson": _to_json,
    }
    sandbox.filters = {name: _at_run_time(function) for name, function in ours.items()} | {
        name: _checked_filter(stock, name)
        for name in _TEXT_FILTERS | _ITEM_FILTERS | _OTHER_FILTERS
    }
    sandbox.tests = {name: _checked_test(stock, name) for name in stock.tests}
    sandbox.globals = {
        "dict": dict,
        "namespace": _Namespace,
        "raise_exception": _raise_exception,
        "range": safe_range,
        "strftime_now": _strftime_now,
    }
    return sandbox
