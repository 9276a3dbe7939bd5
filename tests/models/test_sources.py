"""The families are examples of porting, so they may use nothing of funcnn that a user could not."""

import ast
import importlib
import inspect

import pytest

import funcnn as fn
from funcnn.checkpoint.export import Tensor
from funcnn.checkpoint.files import Location
from funcnn.core.precision import floating

FAMILIES = ["gpt2", "llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3", "mixtral", "qwen3_moe"]
FAMILIES += ["t5", "bert", "resnet"]
HELPERS = ["family", "decoder", "rope", "cache", "tokens", "routed"]
# The library's side of a family, which reaches inside: its files, `scan=` and the chunked loss.
LIBRARY = ["config", "gemma3_multimodal", "blocks", "varying", "loss"]
SHARED = {f"funcnn.models.{name}" for name in (*FAMILIES, *HELPERS, *LIBRARY)}
PUBLIC = [
    getattr(package, name) for package in (fn, fn.functional, fn.init, fn.models) for name in package.__all__
]
PUBLIC += [Location, Tensor, floating]  # two annotations, and a check of an argument


@pytest.mark.parametrize("name", [*FAMILIES, *HELPERS])
def test_a_family_uses_only_public_names_and_the_shared_helpers(name):
    module = importlib.import_module(f"funcnn.models.{name}")
    used, packages = {}, {}
    nodes = list(ast.walk(ast.parse(inspect.getsource(module))))
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("funcnn"):
            others = [one for one in node.names if not {node.module, f"{node.module}.{one.name}"} & SHARED]
            for alias in (one.asname or one.name for one in others):
                value = getattr(module, alias)
                (packages if inspect.ismodule(value) else used)[alias] = value
    for node in nodes:
        if isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            assert (
                owner == "self" or node.attr.endswith("__") or node.attr == "_replace" or node.attr[0] != "_"
            )
            if owner in packages:
                used[ast.unparse(node)] = getattr(packages[owner], node.attr)
    assert [spelling for spelling, value in used.items() if not any(value is one for one in PUBLIC)] == []
