"""The source stays free of the compressed idioms that ruff has no rule for."""

import ast

import pytest

from tests.helpers import ROOT

FOLDERS = ("pipeline", "assets", "ops", "resources", "benchmarks", "tests")
FROZEN = ROOT / "tests/reliability/releases"


def name_bound_by(node):
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return node.id
    if isinstance(node, ast.arg):
        return node.arg
    return None


def is_condition(node):
    if isinstance(node, ast.Compare | ast.BoolOp):
        return True
    if isinstance(node, ast.UnaryOp):
        return isinstance(node.op, ast.Not)
    if isinstance(node, ast.Call):
        return ast.unparse(node.func) in ("bool", "isinstance", "any", "all")
    name = getattr(node, "id", None) or getattr(node, "attr", "")
    return name.lstrip("_").startswith(("is_", "has_", "was_"))


def factors_of(node):
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        return [node.left, node.right]
    if isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Mult):
        return [node.target, node.value]
    return []


def idioms_in(source, *, is_test=False):
    """Yield the line of each, with what to write instead. Outside tests, `:=` is only for a loop's condition."""
    nodes = list(ast.walk(ast.parse(source)))
    loop_tests = [node.test for node in nodes if isinstance(node, ast.While)]
    in_loop_tests = {node for test in loop_tests for node in ast.walk(test)}
    for node in nodes:
        if name_bound_by(node) == "own":
            yield node.lineno, "name the variable for what it holds"
        if any(map(is_condition, factors_of(node))):
            yield node.lineno, "write an `if`, or `where` for arrays"
        if isinstance(node, ast.NamedExpr) and node not in in_loop_tests and not is_test:
            yield node.lineno, "assign in a statement of its own"


def test_no_file_has_a_compressed_idiom():
    paths = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py") if FROZEN not in path.parents]
    assert len(paths) > 300
    problems = []
    for path in paths:
        for line, advice in idioms_in(path.read_text(), is_test=ROOT / "tests" in path.parents):
            problems.append(f"{path.relative_to(ROOT)}:{line}: {advice}")
    assert problems == []


@pytest.mark.parametrize(
    "source",
    [
        "names = [own.name for own in steps]",
        "lost *= not events",
        "text = 'Careful. ' * bool(family)",
        "built += [step] * is_built",
        "if found := store.find(step): pass",
    ],
)
def test_each_idiom_is_found(source):
    assert len(list(idioms_in(source))) == 1


def test_a_loop_may_read_in_its_condition():
    assert list(idioms_in("while chunk := file.read(4 * size): pass")) == []
