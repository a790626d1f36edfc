"""The subset of Python that a skill module may use, checked without running any of it."""

import ast
import re
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from ops.settings import nearest

MAX_CHARACTERS, MAX_DEPTH, MAX_TASKS, MAX_AMOUNT = 20_000, 40, 32, 99
BUILT_INS = ("min", "max", "abs", "float", "int")
JNP_FUNCTIONS = ("where", "minimum", "maximum", "abs", "clip", "logical_and", "logical_or", "logical_not")
STATE_METHODS = ("distance", "near", "facing", "count")

_ALLOWED = (
    *(ast.Return, ast.Assign, ast.AugAssign, ast.If, ast.Expr, ast.IfExp, ast.Call, ast.Attribute, ast.Name),
    *(ast.Constant, ast.Load, ast.Store, ast.BoolOp, ast.And, ast.Or, ast.UnaryOp, ast.Not, ast.USub, ast.UAdd),
    *(ast.Invert, ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow, ast.BitAnd),
    *(ast.BitOr, ast.Compare, ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE),
)
_ADVICE: dict[tuple[type[ast.AST], ...], str] = {
    (ast.Import, ast.ImportFrom): "Imports are not allowed. Remove it: Task and jnp are already there",
    (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp): (
        "Loops are not allowed. Write each term out"
    ),
    (ast.Lambda,): "A lambda is not allowed. Define a function with def, and give its name",
    (ast.FunctionDef,): "A function can't be defined inside another. Move it to the top level",
    (ast.Subscript,): "Indexing is not allowed. Read a value by its name, as in after.wood",
}
_TASK_FORM = 'Write it as Task("name", n=1, done=done, reward=reward), or as Task("name", n=2) for a known task'


class Rejected(Exception):
    """A module can't be used. The message is for its author, whether a person or a model."""

    def __init__(self, problem: str, at: ast.AST | int | None = None) -> None:
        line = at if isinstance(at, int) else getattr(at, "lineno", None)
        super().__init__(f"line {line}: {problem}" if line else problem)


class Task(NamedTuple):
    name: str  # also its expert's
    n: int
    done: str | None  # the names of its functions; None where it repeats a task that is defined earlier
    reward: str | None
    line: int


@dataclass(frozen=True, eq=False)
class Module:
    source: str
    description: str
    constants: dict[str, float]
    functions: dict[str, ast.FunctionDef]
    tasks: tuple[Task, ...]

    @property
    def name(self) -> str:
        return self.tasks[-1].name


def read_module(source: str) -> Module:
    tree = _parse(source)
    constants: dict[str, float] = {}
    functions: dict[str, ast.FunctionDef] = {}
    tasks: tuple[Task, ...] = ()
    for statement in tree.body:
        match statement:
            case ast.Expr(ast.Constant(str())):
                pass
            case ast.FunctionDef():
                _check_function(statement, constants, functions)
                functions[statement.name] = statement
            case ast.Assign([ast.Name("TASKS")], listed) if not tasks:
                tasks = _read_tasks(listed, functions)
            case ast.Assign([ast.Name(name)], value) if name not in (*constants, "TASKS"):
                constants[name] = _number(value, name)
            case _:
                raise _forbidden(statement, "The top level holds only numbers, functions and TASKS, each set once")
    if not tasks:
        raise Rejected(f"There is no list TASKS. End with TASKS = [...], with an entry for each task. {_TASK_FORM}.")
    description = " ".join((ast.get_docstring(tree) or "").encode(errors="replace").decode().split())
    return Module(source, description, constants, functions, tasks)


def _parse(source: str) -> ast.Module:
    if len(source) > MAX_CHARACTERS:
        raise Rejected(f"The module is longer than {MAX_CHARACTERS} characters. Shorten it.")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except SyntaxError as error:
        raise Rejected(f"This is not valid Python ({error.msg}).", error.lineno) from None
    except (ValueError, RecursionError, MemoryError):
        raise Rejected("This can't be read as Python. Simplify it.") from None
    level: list[ast.AST] = [tree]
    for _ in range(MAX_DEPTH):
        for node in level:
            name = getattr(node, "id", None) or getattr(node, "attr", None) or getattr(node, "name", None)
            if isinstance(name, str) and name.startswith("_"):
                raise Rejected(f"{name} is private. Names that start with an underscore are not allowed.", node)
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise Rejected("An expression is too long or too deeply nested. Split it into named parts.", level[0])
    return tree


def _forbidden(node: ast.AST, otherwise: str) -> Rejected:
    advice = next((advice for kinds, advice in _ADVICE.items() if isinstance(node, kinds)), otherwise)
    return Rejected(f"{advice}.", node)


def _number(node: ast.expr, name: str) -> float:
    match node:
        case ast.UnaryOp(ast.USub(), operand):
            return -_number(operand, name)
        case ast.Constant(int() | float() as value) if abs(value) < 1e30:
            return float(value)
    raise _forbidden(node, f"{name} must be a plain number, such as 0.1")


def _check_function(function: ast.FunctionDef, constants: Collection[str], earlier: Collection[str]) -> None:
    given, name = function.args, function.name
    if name in (*earlier, *BUILT_INS):
        raise Rejected(f"{name} is already defined. Choose another name.", function)
    if any([function.decorator_list, given.defaults, given.vararg, given.kwarg, given.kwonlyargs, given.posonlyargs]):
        raise Rejected(f"{name} must have plain arguments, with no defaults, stars or decorators.", function)
    nodes = [node for statement in function.body for node in ast.walk(statement)]
    if unknown := next((node for node in nodes if not isinstance(node, _ALLOWED)), None):
        advice = f"{type(unknown).__name__} is not allowed. Use assignments, if, return, arithmetic and comparisons"
        raise _forbidden(unknown, advice)

    calls = [node for node in nodes if isinstance(node, ast.Call)]
    for call in calls:
        _check_call(call, earlier)
    in_calls = {part for call in calls for part in ast.walk(call.func)}
    texts = {*(call.args[0] for call in calls if _is_method(call)), *(n.value for n in nodes if type(n) is ast.Expr)}
    assigned = [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    names = [*(argument.arg for argument in given.args), *assigned, *constants]
    for node in (node for node in nodes if node not in in_calls):
        match node:
            case ast.Name(unknown_name) if unknown_name not in names:
                raise Rejected(f"{unknown_name} is not defined here. There is: {', '.join(names)}.", node)
            case ast.Attribute(value=holder, ctx=use) if isinstance(use, ast.Store) or type(holder) is not ast.Name:
                raise Rejected("A state's values can only be read, each by one name, as in after.wood.", node)
            case ast.Constant(value) if not (isinstance(value, str) and node in texts):
                _number(node, "This" if isinstance(value, int) else f"{value!r:.40}")
            case ast.Expr(value) if not isinstance(value, ast.Constant):
                raise Rejected("This value is never used. Return it, or assign it to a name.", node)
    if not always_returns(function.body):
        raise Rejected(f"{name} must return a value, whichever way its ifs go.", function)


def _is_method(call: ast.Call) -> bool:
    return isinstance(call.func, ast.Attribute) and call.func.attr in STATE_METHODS


def _check_call(call: ast.Call, earlier: Collection[str]) -> None:
    match call.func, call.args:
        case ast.Name(name), _ if name not in (*earlier, *BUILT_INS):
            problem = f"{name} can't be called. There is only {', '.join(BUILT_INS)}, and functions defined above"
        case ast.Name(), _:
            return
        case ast.Attribute(ast.Name("jnp"), name), _:
            if name in JNP_FUNCTIONS:
                return
            problem = f"jnp.{name} can't be called. Of jnp there is only {', '.join(JNP_FUNCTIONS)}"
        case ast.Attribute(ast.Name(), name), [ast.Constant(str())] if name in STATE_METHODS:
            return
        case _:
            problem = f'This can\'t be called. A state has {", ".join(STATE_METHODS)}, as in after.near("tree")'
    raise Rejected(f"{problem}.", call)


def always_returns(body: list[ast.stmt]) -> bool:
    return any(
        isinstance(line, ast.Return)
        or (isinstance(line, ast.If) and always_returns(line.body) and always_returns(line.orelse))
        for line in body
    )


def _read_tasks(listed: ast.expr, functions: dict[str, ast.FunctionDef]) -> tuple[Task, ...]:
    if not isinstance(listed, ast.List | ast.Tuple) or not 1 <= len(listed.elts) <= MAX_TASKS:
        raise _forbidden(listed, f"TASKS must be a list of 1 to {MAX_TASKS} tasks")
    return tuple(_read_task(entry, functions) for entry in listed.elts)


def _read_task(entry: ast.expr, functions: dict[str, ast.FunctionDef]) -> Task:
    match entry:
        case ast.Call(ast.Name("Task"), [ast.Constant(str() as name)], keywords):
            given = {keyword.arg: keyword.value for keyword in keywords}
        case _:
            raise _forbidden(entry, f"This is not a task. {_TASK_FORM}")
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,39}", name):
        raise Rejected("A task's name is at most 40 small letters, digits and underscores, as in collect_wood.", entry)
    amount = _number(given.pop("n"), "n") if "n" in given else 1.0
    if not (amount.is_integer() and 1 <= amount <= MAX_AMOUNT):
        raise Rejected(f"n must be a whole number from 1 to {MAX_AMOUNT}.", entry)
    if given.keys() not in (set(), {"done", "reward"}):
        raise Rejected(f"{name} needs both done and reward, or neither. {_TASK_FORM}.", entry)
    chosen = {role: _task_function(role, node, functions) for role, node in given.items()}
    return Task(name, int(amount), chosen.get("done"), chosen.get("reward"), entry.lineno)


def _task_function(role: str | None, node: ast.expr, functions: dict[str, ast.FunctionDef]) -> str:
    if not isinstance(node, ast.Name) or node.id not in functions:
        guess = f" Did you mean {nearest(node.id, functions)}?" if functions and isinstance(node, ast.Name) else ""
        raise Rejected(f"{role} must be the name of a function that is defined above, with def.{guess}", node)
    if len(functions[node.id].args.args) not in (2, 3):
        raise Rejected(f"{node.id} must take (before, after) or (before, after, n).", functions[node.id])
    return node.id
