"""A skill module may use only a small subset of Python, which `read_module` checks without running any of it.

A *skill module* is source code that a person or a language model writes. It ends with `TASKS`, the list of what the
agent must do in order. Each new task names a `done` and a `reward` function of the game's states `before` and `after` a
step, and is learned by a network of its own, its *expert*.

The messages of `ModuleRejected` go into the model's prompts, so changing one changes the key of a cached reply.
"""

import ast
import re
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ops.settings import closest_match

MAX_CHARACTERS = 20_000
MAX_DEPTH = 40  # of the syntax tree
MAX_TASKS = 32
MAX_AMOUNT = 99  # the largest `n` of a task

BUILT_INS = ("min", "max", "abs", "float", "int")
JNP_FUNCTIONS = ("where", "minimum", "maximum", "abs", "clip", "logical_and", "logical_or", "logical_not")
STATE_METHODS = ("distance", "near", "facing", "count")

_STATEMENTS = (ast.Return, ast.Assign, ast.AugAssign, ast.If, ast.Expr)
_EXPRESSIONS = (ast.IfExp, ast.Call, ast.Attribute, ast.Name, ast.Constant, ast.Load, ast.Store)
_UNARY = (ast.UnaryOp, ast.Not, ast.USub, ast.UAdd, ast.Invert)
_BINARY = (ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow, ast.BitAnd, ast.BitOr)
_LOGIC = (ast.BoolOp, ast.And, ast.Or)
_COMPARISONS = (ast.Compare, ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_ALLOWED_IN_FUNCTIONS = (*_STATEMENTS, *_EXPRESSIONS, *_UNARY, *_BINARY, *_LOGIC, *_COMPARISONS)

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


class ModuleRejected(Exception):
    """A skill module can't be used. The message is for its author, whether a person or a model."""

    def __init__(self, problem: str, at: ast.AST | int | None = None) -> None:
        """Start the message with the line of `at`, which is a syntax node or a line number."""
        line = at if isinstance(at, int) else getattr(at, "lineno", None)
        super().__init__(f"line {line}: {problem}" if line else problem)


class Task(NamedTuple):
    """A `Task` is one entry of a module's `TASKS`. If it names no functions, it repeats an earlier task."""

    name: str  # which is also its expert's name
    n: int  # the amount that its functions are given
    done: str | None  # the name of the function that tests for success
    reward: str | None  # the name of the function that gives a step's reward
    line: int


@dataclass(frozen=True, eq=False)
class SkillModule:
    """A `SkillModule` is the parsed source of one skill, which is known to keep to the subset."""

    source: str
    description: str  # its docstring, on one line
    constants: dict[str, float]
    functions: dict[str, ast.FunctionDef]
    tasks: tuple[Task, ...]

    @property
    def name(self) -> str:
        """A skill is named after its last task."""
        return self.tasks[-1].name


def read_module(source: str) -> SkillModule:
    """Parse and check a skill's source, and raise `ModuleRejected` at its first fault."""
    tree = _parse(source)
    _check_depth_and_private_names(tree)

    constants: dict[str, float] = {}
    functions: dict[str, ast.FunctionDef] = {}
    tasks: tuple[Task, ...] = ()
    for statement in tree.body:
        match statement:
            case ast.Expr(ast.Constant(str())):
                pass  # a docstring
            case ast.FunctionDef():
                _check_function(statement, constants, functions)
                functions[statement.name] = statement
            case ast.Assign([ast.Name("TASKS")], task_list) if not tasks:
                tasks = _read_tasks(task_list, functions)
            case ast.Assign([ast.Name(name)], value) if name not in (*constants, "TASKS"):
                constants[name] = _read_number(value, name)
            case _:
                raise _forbidden(statement, "The top level holds only numbers, functions and TASKS, each set once")

    if not tasks:
        problem = f"There is no list TASKS. End with TASKS = [...], with an entry for each task. {_TASK_FORM}."
        raise ModuleRejected(problem)
    return SkillModule(source, _read_description(tree), constants, functions, tasks)


def always_returns(body: list[ast.stmt]) -> bool:
    """Tell whether these statements reach a `return`, whichever way their ifs go."""
    for statement in body:
        if isinstance(statement, ast.Return):
            return True
        if isinstance(statement, ast.If) and always_returns(statement.body) and always_returns(statement.orelse):
            return True
    return False


def _parse(source: str) -> ast.Module:
    if len(source) > MAX_CHARACTERS:
        raise ModuleRejected(f"The module is longer than {MAX_CHARACTERS} characters. Shorten it.")
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except SyntaxError as error:
        raise ModuleRejected(f"This is not valid Python ({error.msg}).", error.lineno) from None
    except (ValueError, RecursionError, MemoryError):
        raise ModuleRejected("This can't be read as Python. Simplify it.") from None


def _check_depth_and_private_names(tree: ast.Module) -> None:
    """Walk the tree one level at a time, so that the walk itself needs no recursion."""
    level: list[ast.AST] = [tree]
    for _ in range(MAX_DEPTH):
        for node in level:
            _check_not_private(node)
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise ModuleRejected("An expression is too long or too deeply nested. Split it into named parts.", level[0])


def _check_not_private(node: ast.AST) -> None:
    for field in ("id", "attr", "name"):  # where a variable, an attribute and a definition keep their names
        name = getattr(node, field, None)
        if isinstance(name, str) and name.startswith("_"):
            raise ModuleRejected(f"{name} is private. Names that start with an underscore are not allowed.", node)


def _read_description(tree: ast.Module) -> str:
    docstring = ast.get_docstring(tree) or ""
    encodable = docstring.encode(errors="replace").decode()  # a lone surrogate couldn't be written to a page
    return " ".join(encodable.split())


def _forbidden(node: ast.AST, default_advice: str) -> ModuleRejected:
    """Return the error for a node that is not allowed where it stands, with any advice that fits its kind."""
    for kinds, advice in _ADVICE.items():
        if isinstance(node, kinds):
            return ModuleRejected(f"{advice}.", node)
    return ModuleRejected(f"{default_advice}.", node)


def _read_number(node: ast.expr, name: str) -> float:
    """Return the value of a literal number. If it is anything else, the error calls it `name`."""
    match node:
        case ast.UnaryOp(ast.USub(), operand):
            return -_read_number(operand, name)
        case ast.Constant(int() | float() as value) if abs(value) < 1e30:
            return float(value)
    raise _forbidden(node, f"{name} must be a plain number, such as 0.1")


def _check_function(function: ast.FunctionDef, constants: Collection[str], earlier_functions: Collection[str]) -> None:
    _check_signature(function, earlier_functions)

    nodes = [node for statement in function.body for node in ast.walk(statement)]
    for node in nodes:
        if not isinstance(node, _ALLOWED_IN_FUNCTIONS):
            advice = f"{type(node).__name__} is not allowed. Use assignments, if, return, arithmetic and comparisons"
            raise _forbidden(node, advice)
    for node in nodes:
        if isinstance(node, ast.Call):
            _check_call(node, earlier_functions)

    arguments = [argument.arg for argument in function.args.args]
    assigned = [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    _check_values(nodes, defined_names=[*arguments, *assigned, *constants])

    if not always_returns(function.body):
        raise ModuleRejected(f"{function.name} must return a value, whichever way its ifs go.", function)


def _check_signature(function: ast.FunctionDef, earlier_functions: Collection[str]) -> None:
    name = function.name
    if name in earlier_functions or name in BUILT_INS:
        raise ModuleRejected(f"{name} is already defined. Choose another name.", function)

    arguments = function.args
    extras = [arguments.defaults, arguments.vararg, arguments.kwarg, arguments.kwonlyargs, arguments.posonlyargs]
    if function.decorator_list or any(extras):
        raise ModuleRejected(f"{name} must have plain arguments, with no defaults, stars or decorators.", function)


def _check_call(call: ast.Call, earlier_functions: Collection[str]) -> None:
    """Check what is called. A function sees only those above it, which rules out recursion."""
    match call.func, call.args:
        case ast.Name(name), _:
            if name in earlier_functions or name in BUILT_INS:
                return
            problem = f"{name} can't be called. There is only {', '.join(BUILT_INS)}, and functions defined above"
        case ast.Attribute(ast.Name("jnp"), name), _:
            if name in JNP_FUNCTIONS:
                return
            problem = f"jnp.{name} can't be called. Of jnp there is only {', '.join(JNP_FUNCTIONS)}"
        case ast.Attribute(ast.Name(), name), [ast.Constant(str())] if name in STATE_METHODS:
            return
        case _:
            problem = f'This can\'t be called. A state has {", ".join(STATE_METHODS)}, as in after.near("tree")'
    raise ModuleRejected(f"{problem}.", call)


def _check_values(nodes: Sequence[ast.AST], defined_names: Sequence[str]) -> None:
    """Check the names, attributes and constants among a function's nodes, once its calls have been checked."""
    callee_nodes = _callee_nodes(nodes)
    places_for_text = _places_for_text(nodes)
    for node in nodes:
        if node in callee_nodes:
            continue
        match node:
            case ast.Name(name) if name not in defined_names:
                raise ModuleRejected(f"{name} is not defined here. There is: {', '.join(defined_names)}.", node)
            case ast.Attribute() if isinstance(node.ctx, ast.Store) or not isinstance(node.value, ast.Name):
                raise ModuleRejected("A state's values can only be read, each by one name, as in after.wood.", node)
            case ast.Constant(value) if not (isinstance(value, str) and node in places_for_text):
                # An integer can have too many digits to print.
                _read_number(node, "This" if isinstance(value, int) else f"{value!r:.40}")
            case ast.Expr(value) if not isinstance(value, ast.Constant):
                raise ModuleRejected("This value is never used. Return it, or assign it to a name.", node)


def _callee_nodes(nodes: Sequence[ast.AST]) -> set[ast.AST]:
    """Return the nodes that say what is called, such as those of `after.near` in `after.near("tree")`."""
    callee_nodes: set[ast.AST] = set()
    for node in nodes:
        if isinstance(node, ast.Call):
            callee_nodes.update(ast.walk(node.func))
    return callee_nodes


def _places_for_text(nodes: Sequence[ast.AST]) -> set[ast.AST]:
    """Return the nodes that may be strings: the argument of a state's method, and a line such as a docstring."""
    places: set[ast.AST] = set()
    for node in nodes:
        match node:
            case ast.Call(ast.Attribute(attr=method), [argument]) if method in STATE_METHODS:
                places.add(argument)
            case ast.Expr(value):
                places.add(value)
    return places


def _read_tasks(task_list: ast.expr, functions: dict[str, ast.FunctionDef]) -> tuple[Task, ...]:
    if not isinstance(task_list, ast.List | ast.Tuple) or not 1 <= len(task_list.elts) <= MAX_TASKS:
        raise _forbidden(task_list, f"TASKS must be a list of 1 to {MAX_TASKS} tasks")
    return tuple(_read_task(entry, functions) for entry in task_list.elts)


def _read_task(entry: ast.expr, functions: dict[str, ast.FunctionDef]) -> Task:
    match entry:
        case ast.Call(ast.Name("Task"), [ast.Constant(str() as name)], keywords):
            arguments = {keyword.arg: keyword.value for keyword in keywords}
        case _:
            raise _forbidden(entry, f"This is not a task. {_TASK_FORM}")
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,39}", name):
        problem = "A task's name is at most 40 small letters, digits and underscores, as in collect_wood."
        raise ModuleRejected(problem, entry)

    amount = _read_number(arguments.pop("n"), "n") if "n" in arguments else 1.0
    if not (amount.is_integer() and 1 <= amount <= MAX_AMOUNT):
        raise ModuleRejected(f"n must be a whole number from 1 to {MAX_AMOUNT}.", entry)

    if arguments and arguments.keys() != {"done", "reward"}:
        raise ModuleRejected(f"{name} needs both done and reward, or neither. {_TASK_FORM}.", entry)
    function_names = {role: _read_task_function(role, node, functions) for role, node in arguments.items()}
    return Task(name, int(amount), function_names.get("done"), function_names.get("reward"), entry.lineno)


def _read_task_function(role: str | None, node: ast.expr, functions: dict[str, ast.FunctionDef]) -> str:
    """Return the name of the function that a task is given for `role`, which is `done` or `reward`."""
    if not isinstance(node, ast.Name) or node.id not in functions:
        problem = f"{role} must be the name of a function that is defined above, with def."
        if functions and isinstance(node, ast.Name):
            problem += f" Did you mean {closest_match(node.id, functions)}?"
        raise ModuleRejected(problem, node)

    function = functions[node.id]
    if len(function.args.args) not in (2, 3):
        raise ModuleRejected(f"{node.id} must take (before, after) or (before, after, n).", function)
    return node.id
