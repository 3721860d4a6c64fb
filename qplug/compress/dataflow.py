"""Which layer feeds which, found by following a model's `forward` through its source.

Nothing is run, so this needs no inputs, and every variant gets the same answer whether it calibrates or not.
Both sides of each branch are taken. A call that cannot be followed passes on all that it was given.
"""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from torch import nn

# Where values come from: a layer, or an argument of the model's `forward` by its name.
Origin = nn.Module | str

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
# These tell about a tensor, and carry none of its values.
_METADATA = frozenset({"shape", "size", "ndim", "dim", "dtype", "device"})
_REARRANGEMENTS: dict[str, Callable[..., list[_Value]]] = {
    "list": list,
    "reversed": lambda items: items[::-1],
    "enumerate": lambda items: [_sequence([_Value(), item]) for item in items],
    "zip": lambda *columns: [_sequence(row) for row in zip(*columns, strict=False)],
}


@dataclass
class Dataflow:
    """reads: for each layer in the order of the first calls, what reaches it with no other layer in between.

    returned: the same for the model's output.
    """

    reads: dict[nn.Module, frozenset[Origin]] = field(default_factory=dict)
    returned: frozenset[Origin] = frozenset()


@dataclass(frozen=True)
class _Value:
    """`known` is the object itself if it is a part of the model, or a list of values for a sequence."""

    origins: frozenset[Origin] = frozenset()
    known: Any = None

    @property
    def items(self) -> list[_Value] | None:
        if isinstance(self.known, _CONTAINERS):
            return [_Value(known=child) for child in self.known._modules.values()]
        return self.known if isinstance(self.known, list) else None


def follow_forward(model: nn.Module, is_layer: Callable[[nn.Module], bool]) -> Dataflow:
    reader = _Reader(is_layer)
    model = getattr(model, "_orig_mod", model)  # What torch.compile wrapped.
    definition = _definition(inspect.unwrap(inspect.getattr_static(type(model), "forward")))
    names = _parameters(definition)[1:] if definition else []
    arguments = {name: _Value(frozenset({name})) for name in names}
    reader.flow.returned = reader.call(model, [], arguments, _Value(frozenset({"*"}))).origins
    return reader.flow


class _Reader:
    def __init__(self, is_layer: Callable[[nn.Module], bool]) -> None:
        self.flow = Dataflow()
        self._is_layer = is_layer
        self._entered: set[tuple[CodeType, int]] = set()

    def call(self, callee: Any, args: Sequence[_Value], kwargs: dict[str, _Value], starred: _Value) -> _Value:
        """`starred` stands for all that is passed with `*` or `**`."""
        given = _union([*args, *kwargs.values(), starred])
        if isinstance(callee, nn.Module) and self._is_layer(callee):
            self.flow.reads[callee] = self.flow.reads.get(callee, frozenset()) | given.origins
            return _Value(frozenset({callee}))
        if callee is None or (isinstance(callee, nn.Module) and not callee._modules):
            return given
        if isinstance(callee, nn.ModuleList | nn.ModuleDict):
            # One member, by an index that is not known here, as in a loop over all of them.
            for member in callee.children():
                given = self.call(member, [given], {}, given)
            return given
        if isinstance(callee, MethodType):
            callee, args = callee.__func__, [_Value(known=callee.__self__), *args]
        elif callable(callee) and not isinstance(callee, FunctionType):
            method = "forward" if isinstance(callee, nn.Module) else "__call__"
            callee, args = inspect.getattr_static(type(callee), method), [_Value(known=callee), *args]
        # A function that is handed no part of the model calls no layer.
        part = next((each.known for each in args if isinstance(each.known, nn.Module | MethodType)), None)
        function = inspect.unwrap(callee)
        if part is None or (definition := _definition(function)) is None:
            return given
        if (entry := (function.__code__, id(part))) in self._entered:
            return given
        names = _parameters(definition)
        variables = dict.fromkeys(names, starred) | dict(zip(names, args, strict=False)) | kwargs
        for rest in filter(None, (definition.args.vararg, definition.args.kwarg)):
            unnamed = [value for name, value in kwargs.items() if name not in names]
            variables[rest.arg] = _union([*args[len(names) :], *unnamed, starred])
        frame = _Frame(self, function, variables, part)
        self._entered.add(entry)
        frame.run(definition.body)
        self._entered.remove(entry)
        return _union(frame.returned) if frame.returned else given


class _Frame:
    """One call of a function. `owner` is its `self`."""

    def __init__(self, reader: _Reader, function: Any, variables: dict[str, _Value], owner: Any) -> None:
        self._reader = reader
        self._function = function
        self._variables = variables
        self._owner = owner
        self.returned: list[_Value] = []

    def run(self, statements: Iterable[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.Assign(targets, value):
                    self._assign(targets, self._evaluate(value))
                case ast.AnnAssign(target, _, ast.expr() as value):
                    self._assign([target], self._evaluate(value))
                case ast.AugAssign(target, _, value):
                    self._assign([target], _union(map(self._evaluate, (target, value))))
                case ast.Expr(ast.Call(ast.Attribute(ast.Name() as changed)) as value):
                    # Such as `skips.append(x)`.
                    self._add_to(changed, self._evaluate(value))
                case ast.Return(ast.expr() as value):
                    self.returned.append(self._evaluate(value))
                case ast.If(_, body, orelse):
                    self._branch(body, orelse)
                case ast.For(target, iterable, body):
                    self._loop(target, iterable, functools.partial(self.run, body))
                case ast.While(body=body) | ast.With(body=body) | ast.Try(body=body):
                    self.run(body)

    def _branch(self, body: list[ast.stmt], orelse: list[ast.stmt]) -> None:
        before = dict(self._variables)
        self.run(body)
        taken, self._variables = self._variables, before
        self.run(orelse)
        for name, value in taken.items():
            if (other := self._variables.setdefault(name, value)) is not value:
                self._variables[name] = _Value(value.origins | other.origins, value.known or other.known)

    def _loop(self, target: ast.expr, iterable: ast.expr, body: Callable[[], None]) -> None:
        whole = self._evaluate(iterable)
        for item in whole.items or [_Value(whole.origins)]:
            self._assign([target], item)
            body()

    def _assign(self, targets: Iterable[ast.expr], value: _Value) -> None:
        for target in targets:
            match target:
                case ast.Name(name):
                    self._variables[name] = value
                case ast.Tuple(parts) | ast.List(parts):
                    items = value.items or []
                    for index, part in enumerate(parts):
                        self._assign(
                            [part], items[index] if len(items) == len(parts) else _Value(value.origins)
                        )
                case ast.Subscript(ast.Name() as changed) | ast.Attribute(ast.Name() as changed):
                    self._add_to(changed, value)

    def _add_to(self, variable: ast.Name, value: _Value) -> None:
        if (old := self._variables.get(variable.id)) and not isinstance(old.known, nn.Module):
            self._variables[variable.id] = _union([old, value])

    def _evaluate(self, node: ast.AST) -> _Value:
        match node:
            case ast.Constant() | ast.JoinedStr() | ast.operator():
                return _Value()
            case ast.Name(name):
                return self._variables.get(name) or _Value(known=_outer_function(self._function, name))
            case ast.Attribute(ast.Call(ast.Name("super")), name):
                return _Value(known=_inherited(self._owner, self._function, name))
            case ast.Attribute(holder, name):
                value = self._evaluate(holder)
                return _Value() if name in _METADATA else _Value(value.origins, _member(value.known, name))
            case ast.Subscript(holder, index):
                return _indexed(self._evaluate(holder), index)
            case ast.Tuple(parts) | ast.List(parts):
                return _sequence([self._evaluate(part) for part in parts])
            case ast.NamedExpr(target, expression):
                self._assign([target], value := self._evaluate(expression))
                return value
            case ast.IfExp(_, body, orelse):
                return _union(map(self._evaluate, (body, orelse)))
            case ast.ListComp(element, [loop]) | ast.GeneratorExp(element, [loop]):
                made: list[_Value] = []
                self._loop(loop.target, loop.iter, lambda: made.append(self._evaluate(element)))
                return _union(made)
            case ast.Call():
                return self._call(node)
        return _union(map(self._evaluate, ast.iter_child_nodes(node)))

    def _call(self, node: ast.Call) -> _Value:
        callee = self._evaluate(node.func)
        args = [self._evaluate(each) for each in node.args if not isinstance(each, ast.Starred)]
        kwargs = {each.arg: self._evaluate(each.value) for each in node.keywords if each.arg}
        starred = [each for each in node.args if isinstance(each, ast.Starred)]
        unpacked = _union(map(self._evaluate, [*starred, *(each for each in node.keywords if not each.arg)]))
        match node.func:
            case ast.Name(name) if name in _REARRANGEMENTS and (columns := _columns(name, args)):
                return _sequence(_REARRANGEMENTS[name](*columns))
            case ast.Attribute(attr="values" | "children") if isinstance(callee.known, MethodType):
                return _Value(known=callee.known.__self__)
            case ast.Attribute(attr="type_as" | "expand_as" | "view_as" | "to"):
                return _Value(callee.origins)
        result = self._reader.call(callee.known, args, kwargs, unpacked)
        return result if callee.known is not None else _union([callee, result])


def _union(values: Iterable[_Value]) -> _Value:
    return _Value(frozenset[Origin]().union(*(value.origins for value in values)))


def _sequence(items: Sequence[_Value]) -> _Value:
    return _Value(_union(items).origins, list(items))


def _columns(function: str, args: list[_Value]) -> list[list[_Value]]:
    """The items of each sequence that a built-in function is given, or none if no sequence is known."""
    args = args if function == "zip" else args[:1]
    length = max((len(each.items or []) for each in args), default=0)
    return [each.items or [_Value(each.origins)] * length for each in args] if length else []


def _indexed(value: _Value, index: ast.expr) -> _Value:
    if not isinstance(value.known, _CONTAINERS):
        return _Value(value.origins)
    try:
        if isinstance(index, ast.Slice):
            bounds: list[Any] = [
                each and ast.literal_eval(each) for each in (index.lower, index.upper, index.step)
            ]
            return _Value(known=nn.Sequential(*list(value.known.children())[slice(*bounds)]))
        return _Value(known=value.known[ast.literal_eval(index)])
    except (ValueError, TypeError, LookupError):
        return value


def _member(holder: Any, name: str) -> Any:
    """A submodule, method or callable attribute. Properties are left alone, since they would run code."""
    if holder is None or isinstance(holder, list):
        return None
    if isinstance(holder, nn.Module) and (name in holder._modules or name == "forward"):
        return holder._modules.get(name, holder)
    found = inspect.getattr_static(holder, name, None)
    if isinstance(found, FunctionType) and hasattr(type(holder), name):
        return MethodType(found, holder)
    return found if callable(found) else None


def _inherited(owner: Any, function: FunctionType, name: str) -> Any:
    """What `super().name` is within `function`."""
    kind = _closure(function).get("__class__")
    found = inspect.getattr_static(kind.__mro__[1], name, None) if kind else None
    return MethodType(found, owner) if isinstance(found, FunctionType) else None


def _outer_function(function: FunctionType, name: str) -> FunctionType | None:
    found = _closure(function).get(name, function.__globals__.get(name))
    return found if isinstance(found, FunctionType) else None


def _closure(function: FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != CellType()}


def _parameters(definition: ast.FunctionDef) -> list[str]:
    arguments = definition.args
    return [each.arg for each in (*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs)]


def _definition(function: Any) -> ast.FunctionDef | None:
    return _parsed(function.__code__) if isinstance(function, FunctionType) else None


@functools.cache
def _parsed(code: CodeType) -> ast.FunctionDef | None:
    try:
        source = inspect.getsource(code)
        # Dedenting a method would fail where a comment or a string's line begins further left.
        tree = ast.parse(f"class Holder:\n{source}" if source[0].isspace() else source)
    except (OSError, SyntaxError):
        return None
    return next((node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)), None)
