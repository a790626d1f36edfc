"""Evaluating a checked module's functions as JAX operations on single numbers.

A module is never given to `exec`, so it has no way to reach a Python object. Both sides of an `if` are computed and
one is selected, which lets plain Python run under `jit`.
"""

import ast
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ops.studies.skills.language import Module, Rejected, always_returns
from ops.studies.skills.state import State

Scope = dict[str, Any]
Returned = list[tuple[Any, jax.Array]]  # (condition, value); the first that holds is the result

_ON_NUMBERS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_ON_TRUTHS: dict[type, Callable[..., Any]] = {
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.Invert: operator.invert,
}
_BUILT_INS: dict[str, Callable[..., Any]] = {
    "min": lambda first, second, *more: functools.reduce(jnp.minimum, (first, second, *more)),
    "max": lambda first, second, *more: functools.reduce(jnp.maximum, (first, second, *more)),
    "abs": jnp.abs,
    "float": lambda value: value.astype(jnp.float32),
    "int": lambda value: jnp.trunc(value.astype(jnp.float32)),
}


def call(module: Module, name: str, arguments: Sequence[Any]) -> jax.Array:
    """A bool or a float32."""
    function = module.functions[name]
    if len(arguments) != len(function.args.args):
        raise Rejected(f"{name} takes {len(function.args.args)} arguments, and is given {len(arguments)}.", function)
    scope: Scope = {key: jnp.float32(value) for key, value in module.constants.items()}
    scope |= {argument.arg: value for argument, value in zip(function.args.args, arguments, strict=True)}
    *earlier, (_, result) = _Frame(module, scope).run(function.body)
    for condition, value in reversed(earlier):
        result = jnp.where(condition, value, result)
    return result


class _Frame:
    def __init__(self, module: Module, scope: Scope) -> None:
        self._module, self.scope = module, scope

    def run(self, body: list[ast.stmt]) -> Returned:
        returned: Returned = []
        for statement in body:
            match statement:
                case ast.Return(value):
                    returned.append((True, self._scalar(value, statement)))
                case ast.Assign(targets, value):
                    if any(isinstance(self.scope.get(ast.unparse(target)), State) for target in targets):
                        raise Rejected("A state can't be replaced. Choose another name.", statement)
                    self.scope |= dict.fromkeys(map(ast.unparse, targets), self._scalar(value, statement))
                case ast.AugAssign(ast.Name(name) as target, op, value):
                    self.scope[name] = self._apply(op, statement, target, value)
                case ast.If():
                    returned += self._branch(statement)
            if always_returns([statement]):
                break
        return returned

    def _branch(self, statement: ast.If) -> Returned:
        test = self._scalar(statement.test, statement) != 0
        yes = _Frame(self._module, dict(self.scope))
        no = _Frame(self._module, dict(self.scope))
        returned = [(test & condition, value) for condition, value in yes.run(statement.body)]
        returned += [(~test & condition, value) for condition, value in no.run(statement.orelse)]
        if always_returns(statement.body) or always_returns(statement.orelse):
            self.scope = (no if always_returns(statement.body) else yes).scope
        else:  # a name that only one side sets is not defined afterwards
            pairs = {name: (value, no.scope[name]) for name, value in yes.scope.items() if name in no.scope}
            self.scope = {name: a if a is b else jnp.where(test, a, b) for name, (a, b) in pairs.items()}
        return returned

    def _scalar(self, node: ast.expr | None, at: ast.AST) -> jax.Array:
        if node is None or isinstance(value := self._value(node), State):
            raise Rejected("A number or a truth value is needed here, as in after.wood >= 1.", at)
        return value

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(int() | float() as value):
                return jnp.bool(value) if isinstance(value, bool) else jnp.float32(float(value))
            case ast.Name(name) if name in self.scope:
                return self.scope[name]
            case ast.Name(name):
                raise Rejected(f"{name} may have no value here. Set it before the if, or before it is used.", node)
            case ast.Attribute(holder, name):
                return self._ask(holder, "value", name)
            case ast.UnaryOp(ast.Not(), operand):
                return self._scalar(operand, node) == 0
            case ast.UnaryOp(op, operand):
                return self._apply(op, node, operand)
            case ast.BinOp(left, op, right):
                return self._apply(op, node, left, right)
            case ast.Compare(left, ops, others):
                pairs = zip(ops, [left, *others], others, strict=False)
                return functools.reduce(operator.and_, (self._apply(op, node, a, b) for op, a, b in pairs))
            case ast.BoolOp(op, operands):
                goes_on_if = isinstance(op, ast.And)
                values = (self._scalar(operand, node) for operand in operands)
                return functools.reduce(lambda a, b: jnp.where((a != 0) == goes_on_if, b, a), values)
            case ast.IfExp(test, yes, no):
                return jnp.where(self._scalar(test, node) != 0, self._scalar(yes, node), self._scalar(no, node))
            case ast.Call():
                return self._call(node)
        raise Rejected(f"{type(node).__name__} is not allowed.", node)

    def _apply(self, op: ast.AST, at: ast.AST, *operands: ast.expr) -> jax.Array:
        values = [self._scalar(operand, at) for operand in operands]
        if type(op) in _ON_NUMBERS:
            return _ON_NUMBERS[type(op)](*(value.astype(jnp.float32) for value in values))
        if any(value.dtype != bool for value in values):
            raise Rejected("&, | and ~ are for truth values. Use and, or and not.", at)
        return _ON_TRUTHS[type(op)](*values)

    def _call(self, node: ast.Call) -> Any:
        match node.func, node.args:
            case ast.Name(name), arguments if name in self._module.functions:
                return call(self._module, name, [self._value(argument) for argument in arguments])
            case ast.Attribute(holder, method), [ast.Constant(str() as thing)]:
                return self._ask(holder, method, thing)
        name = ast.unparse(node.func)
        function = _BUILT_INS.get(name) or getattr(jnp, name.removeprefix("jnp."))
        values = [self._scalar(argument, node) for argument in node.args]
        try:
            return function(*values)
        except (TypeError, ValueError):
            raise Rejected(f"{name} can't take {len(values)} arguments.", node) from None

    def _ask(self, holder: ast.expr, method: str, argument: str) -> jax.Array:
        if not isinstance(state := self._value(holder), State):
            raise Rejected(f"{ast.unparse(holder)} is not a state. Use before or after.", holder)
        try:
            return getattr(state, method)(argument)
        except Rejected as error:
            raise Rejected(str(error), holder) from None
