"""The families are examples of porting, so they may use nothing of funcnn that a user could not."""

import ast
import importlib
import inspect

import pytest

import funcnn as fn

HELPERS = ["family", "decoder", "rope", "cache"]
PUBLIC = [
    getattr(package, name) for package in (fn, fn.functional, fn.init, fn.models) for name in package.__all__
]


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "bert", "resnet", *HELPERS])
def test_a_family_uses_only_public_names_and_the_shared_helpers(name):
    module = importlib.import_module(f"funcnn.models.{name}")
    used, packages = {}, {}
    nodes = list(ast.walk(ast.parse(inspect.getsource(module))))
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("funcnn"):
            if node.module.removeprefix("funcnn.models.") in (*HELPERS, "config"):
                continue
            for alias in (one.asname or one.name for one in node.names):
                value = getattr(module, alias)
                (packages if inspect.ismodule(value) else used)[alias] = value
    for node in nodes:
        if isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            assert owner == "self" or node.attr == "__init__" or not node.attr.startswith("_")
            if owner in packages:
                used[ast.unparse(node)] = getattr(packages[owner], node.attr)
    assert [spelling for spelling, value in used.items() if not any(value is one for one in PUBLIC)] == []
