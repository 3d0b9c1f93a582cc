"""Jinja's sandbox keeps a template from Python's insides. These guards also keep it within its budget.

Every way to repeat work or make a value passes through one. While a template compiles there is no budget, so the guards
raise, and Jinja leaves to run time the constants that it would have worked out.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial, wraps
from types import BuiltinMethodType
from typing import Any

from jinja2 import nodes
from jinja2.runtime import BlockReference, Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from unstall.text.sandbox import costs
from unstall.text.sandbox.budget import BUDGET, SCALARS, refuse

_INTEGER_BITS = 64
_DICT_ATTRIBUTES = frozenset(dir(dict))
_PLAIN_METHODS = frozenset(("startswith", "endswith", "strip", "lstrip", "rstrip"))
_COMPARING_TESTS = (
    *("==", "eq", "equalto", "!=", "ne", ">", "gt", "greaterthan", ">=", "ge", "<", "lt", "lessthan", "<=", "le"),
    *("in", "lower", "upper", "filter", "test"),
)
_DIVIDING_TESTS = ("odd", "even", "divisibleby")  # given a string, their `%` would format it


class GuardedEnvironment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "-", "*", "**", "%"))

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **settings: Any) -> None:
        super().__init__(optimized=False, **settings)
        del self.globals["lipsum"]
        for name, function in {**self.filters, **filters}.items():
            cost = costs.FILTERS.get(name, costs.linear)
            self.filters[name] = _guarded(function, cost) if cost else function
        self.filters["int"] = _with_small_result(self.filters["int"])
        self.filters |= {guard.__name__: guard for guard in _NODE_GUARDS}
        tests: dict[str, Any] = self.tests
        tests |= {name: _comparing(tests[name]) for name in _COMPARING_TESTS}
        tests |= {name: _dividing(tests[name]) for name in _DIVIDING_TESTS}

    def guard(self, tree: nodes.Template) -> nodes.Template:
        return _Guarding().visit(tree).set_environment(self)

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        budget, listed = BUDGET.get(), list(pieces)
        budget.reserve(sum(map(len, listed)))
        return budget.keep("".join(listed))

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Jinja gets to `message.role` by way of an exception. Skipping that pays for the guards.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if type(argument) is str and len(argument) < 1024 and type(obj) is dict and argument not in _DICT_ATTRIBUTES:
            return obj[argument] if argument in obj else self.undefined(obj=obj, name=argument)
        BUDGET.get().tick()  # a filter may follow a long path of attributes for each item
        return super().getitem(obj, _visited(argument))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = BUDGET.get()
        if operator == "+" and type(left) is str:  # by far the commonest
            return budget.keep(left + right)
        if operator == "*":
            repeated, times = (right, left) if isinstance(left, int) else (left, right)
            if isinstance(repeated, Sequence) and isinstance(times, int):
                budget.reserve(8 * len(repeated) * times)
        elif operator == "**" and isinstance(left, int) and isinstance(right, int) and abs(left) > 1:
            _small(1 << min(max(right, 0), _INTEGER_BITS))
        elif operator == "%" and isinstance(left, str):
            budget.reserve(costs.percent_formatted(budget, left, [_visited(right)]))
        elif operator == "-":  # of a dict's keys, it hashes them
            left, right = _visited(left), _visited(right)
        result = self.binop_table[operator](left, right)
        return _small(result) if type(result) in SCALARS else budget.keep(result)

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if type(function) is BuiltinMethodType and _is_plain(function, arguments):
            result = function(*arguments)
            return result if type(result) is bool else BUDGET.get().keep(result)
        run = super().call
        if isinstance(function, Macro | LoopContext | BlockReference):
            BUDGET.get().tick()
            return run(context, function, *arguments, **keywords)
        if function is Namespace and not arguments:
            return BUDGET.get().keep(run(context, function, **keywords), costs.ITEM * len(keywords))
        keywords.pop("_loop_vars", None)  # Jinja's own, for functions that take the context. We offer none.
        keywords.pop("_block_vars", None)
        owner = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        if isinstance(owner, dict):
            return _call_on_dict(function, arguments)
        cost: costs.Cost | None = costs.linear
        if isinstance(owner, str | int | type):
            cost = costs.STRING_METHODS.get(function.__name__) if isinstance(owner, str) else None
        if cost is None:
            raise SecurityError(f"the method {function.__name__!r} is not offered to templates")
        return _within_budget(partial(run, context, function), cost, owner, arguments, keywords)


def _is_plain(method: BuiltinMethodType, arguments: Sequence[Any]) -> bool:
    """Whether this is one of the commonest calls, in a form that needs no estimate."""
    if type(method.__self__) is not str or method.__name__ not in _PLAIN_METHODS:
        return False
    return not arguments or (len(arguments) == 1 and type(arguments[0]) is str and len(arguments[0]) < 32)


def _call_on_dict(method: Any, arguments: Sequence[Any]) -> Any:
    if method.__name__ == "get":
        return method(*map(_visited, arguments[:1]), *arguments[1:])
    return BUDGET.get().keep(method(*map(_visited, arguments)))


def _within_budget(
    function: Callable[..., Any], cost: costs.Cost, subject: Any, arguments: Sequence[Any], keywords: dict[str, Any]
) -> Any:
    budget = BUDGET.get()
    if arguments or keywords:
        arguments = [_visited(_measurable(argument)) for argument in arguments]
        keywords = {name: _visited(_measurable(argument)) for name, argument in keywords.items()}
    size = cost(budget, subject, [*arguments, *keywords.values()])
    budget.reserve(size)
    result = function(*arguments, **keywords)
    if type(result) in SCALARS:
        return result
    return budget.keep(result, 0 if isinstance(result, str) else size)


def _guarded(function: Callable[..., Any], cost: costs.Cost) -> Callable[..., Any]:
    place = 1 if hasattr(function, "jinja_pass_arg") else 0  # of the value, after what Jinja itself passes

    @wraps(function)
    def guarded(*arguments: Any, **keywords: Any) -> Any:
        leading = (*arguments[:place], _measurable(arguments[place]))
        return _within_budget(partial(function, *leading), cost, leading[-1], arguments[place + 1 :], keywords)

    return guarded


def _measurable(value: Any) -> Any:
    """Filters such as `map` give generators, whose size shows only once they have run."""
    if type(value) is str or type(value) in SCALARS:
        return value
    if isinstance(value, Iterator) and not isinstance(value, LoopContext):
        value = BUDGET.get().keep(list(value))
    return value


def _with_small_result(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments, **keywords: _small(function(*arguments, **keywords))


def _comparing(test: Callable[..., bool]) -> Callable[..., bool]:
    @wraps(test)
    def guarded(*arguments: Any, **keywords: Any) -> bool:
        return test(*map(_visited, arguments), **{name: _visited(value) for name, value in keywords.items()})

    return guarded


def _dividing(test: Callable[..., bool]) -> Callable[..., bool]:
    return lambda value, *arguments, **keywords: not isinstance(value, str) and test(value, *arguments, **keywords)


def _small(number: Any) -> Any:
    if type(number) is int and number.bit_length() > _INTEGER_BITS:
        refuse(f"works out a number past its limit of {_INTEGER_BITS} bits")
    return number


def _tick(value: Any) -> Any:
    BUDGET.get().tick()
    return value


def _visited(value: Any) -> Any:
    """For a value that is about to be compared, hashed or printed."""
    if type(value) in SCALARS or (type(value) is str and len(value) < 1024):
        return value
    budget = BUDGET.get()
    budget.reserve(4 * budget.size_of(value))
    return value


def _searched(value: Any) -> Any:
    return value if type(value) is dict else _visited(value)


def _iterated(value: Any) -> Any:
    if isinstance(value, str):
        BUDGET.get().reserve(costs.ITEM * len(value))
    return value


def _made(value: Any) -> Any:
    return BUDGET.get().keep(value)


def _written(value: Any) -> Any:
    BUDGET.get().spend(8)  # its place in the list of what has been written
    return value if isinstance(value, str) else _made(str(_visited(value)))


def _concatenated(values: Sequence[Any]) -> str:
    return GuardedEnvironment.concat([part if type(part) is str else _made(str(_visited(part))) for part in values])


_NODE_GUARDS = (_tick, _visited, _searched, _iterated, _made, _written, _concatenated)


def _through(guard: Callable[..., Any], node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, guard.__name__, [], [], None, None, lineno=node.lineno)


class _Guarding(NodeTransformer):
    """Puts guards on the kinds of node for which Jinja has no hook."""

    def generic_visit(self, node: nodes.Node, *arguments: Any, **keywords: Any) -> nodes.Node:
        if isinstance(node, nodes.Operand) and _is_short_list(node.expr):
            return node
        node = super().generic_visit(node)
        match node:
            case nodes.Const():
                _small(node.value)
            case nodes.For():
                node.iter = _through(_iterated, node.iter)
                node.test = node.test and _through(_tick, node.test)
                node.body.insert(0, nodes.ExprStmt(_through(_tick, nodes.Const(None)), lineno=node.lineno))
            case nodes.Output():
                node.nodes = [_through(_written, child) for child in node.nodes]
            case nodes.Concat():
                return _through(_concatenated, nodes.Tuple(node.nodes, "load", lineno=node.lineno))
            case nodes.Compare():
                node.expr = _unless_constant(_visited, node.expr)
            case nodes.Operand():
                node.expr = _unless_constant(_searched if node.op in ("in", "notin") else _visited, node.expr)
            case nodes.Pair():
                node.key = _unless_constant(_visited, node.key)
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load") | nodes.Getitem(arg=nodes.Slice()):
                return _through(_made, node)
            case nodes.Call() | nodes.Filter() | nodes.Test() if node.dyn_args:
                node.dyn_args = _through(_iterated, node.dyn_args)
        return node


def _is_short_list(node: nodes.Expr) -> bool:
    """As in `role in ["user", "tool"]`, where the list is gone as soon as it has been searched."""
    items = node.items if isinstance(node, nodes.List | nodes.Tuple) else None
    return items is not None and len(items) < 32 and all(isinstance(item, nodes.Const) for item in items)


def _unless_constant(guard: Callable[..., Any], node: nodes.Expr) -> nodes.Expr:
    return node if isinstance(node, nodes.Const) else _through(guard, node)
