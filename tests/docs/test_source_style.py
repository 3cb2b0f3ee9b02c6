"""The rules of style that no linter checks."""

import ast
from collections import Counter
from pathlib import Path

import pytest

import gridfleet

SOURCE = Path(gridfleet.__file__).parent


@pytest.fixture(scope="module")
def modules():
    return {path: ast.parse(path.read_bytes()) for path in SOURCE.rglob("*.py")}


def is_condition(node):
    return isinstance(node, ast.Compare) or isinstance(getattr(node, "op", None), ast.Not)


def lines_that_count_a_condition(tree):
    return sorted(
        node.lineno
        for node in ast.walk(tree)
        if isinstance(node, ast.BinOp | ast.AugAssign)
        and isinstance(node.op, ast.Add | ast.Sub | ast.Mult)
        and any(map(is_condition, ast.iter_child_nodes(node)))
    )


def test_no_two_classes_have_one_name(modules):
    nodes = [node for tree in modules.values() for node in tree.body]
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert names["Scenario"] == 1
    assert [name for name, count in names.items() if count > 1] == []


def test_no_condition_is_used_as_a_number(modules):
    assert lines_that_count_a_condition(ast.parse("a = b * (c > 0)\na += not b")) == [1, 2]
    found = {path: lines_that_count_a_condition(tree) for path, tree in modules.items()}
    assert {path: lines for path, lines in found.items() if lines} == {}
