"""The interpreter evaluates a checked skill module's functions as JAX operations on single numbers.

A skill module is the source of a skill's `done` and `reward` functions, in a small subset of Python. They read the game
through the states `before` and `after` a step, each an `ObservedState`, as in `after.wood` or `after.near("tree")`.

A person or a language model writes the module. It is never given to `exec`, and `language.read_module` has already
refused any call that is not on its lists, so it has no way to reach a Python object.

Both sides of an `if` are computed and one is selected, which lets plain Python run under `jit`.
"""

import ast
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ops.studies.skills.language import ModuleRejected, SkillModule, always_returns
from ops.studies.skills.state import ObservedState

# Each variable holds an `ObservedState`, or a scalar that is a bool or a float32.
_Variables = dict[str, Any]

_OPERATORS_ON_NUMBERS: dict[type, Callable[..., Any]] = {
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
_OPERATORS_ON_BOOLS: dict[type, Callable[..., Any]] = {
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


class _PossibleReturn(NamedTuple):
    """A `_PossibleReturn` is one `return` statement. A function's result is that of the first whose condition holds."""

    condition: jax.Array | bool  # whether the ifs around it lead to it
    value: jax.Array


def call_function(module: SkillModule, name: str, arguments: Sequence[ObservedState | jax.Array]) -> jax.Array:
    """Call one of a module's functions, and return its result as a bool or float32 scalar."""
    function = module.functions[name]
    parameters = function.args.args
    if len(arguments) != len(parameters):
        raise ModuleRejected(f"{name} takes {len(parameters)} arguments, and is given {len(arguments)}.", function)

    variables: _Variables = {constant: jnp.float32(value) for constant, value in module.constants.items()}
    for parameter, argument in zip(parameters, arguments, strict=True):
        variables[parameter.arg] = argument

    *earlier_returns, last_return = _Frame(module, variables).run(function.body)
    result = last_return.value  # a checked function always returns, so this needs no condition
    for condition, value in reversed(earlier_returns):
        result = jnp.where(condition, value, result)
    return result


class _Frame:
    """A `_Frame` runs a function's body, or one side of an `if`, and holds its variables."""

    def __init__(self, module: SkillModule, variables: _Variables) -> None:
        self._module = module
        self.variables = variables

    def run(self, body: list[ast.stmt]) -> list[_PossibleReturn]:
        """Run the statements, and list the returns among them in order."""
        returns = []
        for statement in body:
            match statement:
                case ast.Return(expression):
                    returns.append(_PossibleReturn(True, self._scalar(expression, statement)))
                case ast.Assign(targets, expression):
                    names = [ast.unparse(target) for target in targets]
                    if any(isinstance(self.variables.get(name), ObservedState) for name in names):
                        raise ModuleRejected("A state can't be replaced. Choose another name.", statement)
                    value = self._scalar(expression, statement)
                    self.variables.update(dict.fromkeys(names, value))
                case ast.AugAssign(ast.Name(name) as target, op, expression):
                    self.variables[name] = self._apply_operator(op, statement, target, expression)
                case ast.If():
                    returns += self._run_if(statement)
            if always_returns([statement]):
                break
        return returns

    def _run_if(self, statement: ast.If) -> list[_PossibleReturn]:
        """Run both sides of an `if`, and go on with the variables that they leave."""
        test = self._scalar(statement.test, statement) != 0
        if_true = _Frame(self._module, dict(self.variables))
        if_false = _Frame(self._module, dict(self.variables))

        returns = []
        for condition, value in if_true.run(statement.body):
            returns.append(_PossibleReturn(test & condition, value))
        for condition, value in if_false.run(statement.orelse):
            returns.append(_PossibleReturn(~test & condition, value))

        if always_returns(statement.body):
            self.variables = if_false.variables
        elif always_returns(statement.orelse):
            self.variables = if_true.variables
        else:
            self.variables = _select_variables(test, if_true.variables, if_false.variables)
        return returns

    def _scalar(self, node: ast.expr | None, at: ast.AST) -> jax.Array:
        """Evaluate an expression that must be there, and must not be a state. An error names the line of `at`."""
        value = None if node is None else self._evaluate(node)
        if value is None or isinstance(value, ObservedState):
            raise ModuleRejected("A number or a truth value is needed here, as in after.wood >= 1.", at)
        return value

    def _evaluate(self, node: ast.expr) -> ObservedState | jax.Array:
        match node:
            case ast.UnaryOp(ast.Not(), operand):
                return self._scalar(operand, node) == 0
            case ast.UnaryOp(op, operand):
                return self._apply_operator(op, node, operand)
            case ast.BinOp(left, op, right):
                return self._apply_operator(op, node, left, right)
            case ast.Compare():
                return self._compare(node)
            case ast.BoolOp():
                return self._and_or(node)
            case ast.IfExp(test, if_true, if_false):
                condition = self._scalar(test, node) != 0
                return jnp.where(condition, self._scalar(if_true, node), self._scalar(if_false, node))
            case ast.Call():
                return self._call(node)
        return self._read(node)

    def _read(self, node: ast.expr) -> ObservedState | jax.Array:
        """Return the value of a literal, a variable or a state's attribute."""
        match node:
            case ast.Constant(bool() as truth):
                return jnp.bool(truth)
            case ast.Constant(int() | float() as number):
                return jnp.float32(float(number))
            case ast.Name(name) if name in self.variables:
                return self.variables[name]
            case ast.Name(name):
                problem = f"{name} may have no value here. Set it before the if, or before it is used."
                raise ModuleRejected(problem, node)
            case ast.Attribute(state_node, name):
                return self._ask_state(state_node, "value", name)
        raise ModuleRejected(f"{type(node).__name__} is not allowed.", node)

    def _compare(self, node: ast.Compare) -> jax.Array:
        """Evaluate a comparison. As in Python, `a < b < c` means `a < b and b < c`."""
        left_sides = [node.left, *node.comparators[:-1]]
        outcomes = []
        for op, left, right in zip(node.ops, left_sides, node.comparators, strict=True):
            outcomes.append(self._apply_operator(op, node, left, right))
        return functools.reduce(operator.and_, outcomes)

    def _and_or(self, node: ast.BoolOp) -> jax.Array:
        """Evaluate `and` or `or`. As in Python, the result is the operand that settles it."""
        result = self._scalar(node.values[0], node)
        for operand in node.values[1:]:
            value = self._scalar(operand, node)
            if isinstance(node.op, ast.And):
                result = jnp.where(result != 0, value, result)
            else:
                result = jnp.where(result != 0, result, value)
        return result

    def _apply_operator(self, op: ast.AST, at: ast.AST, *operands: ast.expr) -> jax.Array:
        """Evaluate the operands, and apply an operator to them. An error names the line of `at`."""
        values = [self._scalar(operand, at) for operand in operands]
        if type(op) in _OPERATORS_ON_NUMBERS:
            numbers = [value.astype(jnp.float32) for value in values]
            return _OPERATORS_ON_NUMBERS[type(op)](*numbers)
        if any(value.dtype != bool for value in values):
            raise ModuleRejected("&, | and ~ are for truth values. Use and, or and not.", at)
        return _OPERATORS_ON_BOOLS[type(op)](*values)

    def _call(self, node: ast.Call) -> jax.Array:
        """Call a function of the module, a state's method, a built-in, or one of the allowed functions of `jnp`."""
        match node.func, node.args:
            case ast.Name(name), arguments if name in self._module.functions:
                return call_function(self._module, name, [self._evaluate(argument) for argument in arguments])
            case ast.Attribute(state_node, method), [ast.Constant(str() as thing_name)]:
                return self._ask_state(state_node, method, thing_name)

        name = ast.unparse(node.func)
        function = _BUILT_INS[name] if name in _BUILT_INS else getattr(jnp, name.removeprefix("jnp."))
        values = [self._scalar(argument, node) for argument in node.args]
        try:
            return function(*values)
        except (TypeError, ValueError):
            raise ModuleRejected(f"{name} can't take {len(values)} arguments.", node) from None

    def _ask_state(self, state_node: ast.expr, method: str, argument: str) -> jax.Array:
        """Call a method of the `ObservedState` that `state_node` names. `after.wood` calls `value("wood")`."""
        state = self._evaluate(state_node)
        if not isinstance(state, ObservedState):
            raise ModuleRejected(f"{ast.unparse(state_node)} is not a state. Use before or after.", state_node)
        try:
            return getattr(state, method)(argument)
        except ModuleRejected as error:
            raise ModuleRejected(str(error), state_node) from None  # the same message, with its line


def _select_variables(test: jax.Array, if_true: _Variables, if_false: _Variables) -> _Variables:
    """Return the variables after an `if`. A name that only one side sets is not defined afterwards."""
    selected = {}
    for name, value in if_true.items():
        if name not in if_false:
            continue
        if value is if_false[name]:
            selected[name] = value
        else:
            selected[name] = jnp.where(test, value, if_false[name])
    return selected
