"""Tensor parallelism for an imported model, from the plan in its transformers class."""

from jax.sharding import Mesh

from funcnn.core import Module
from funcnn.core.node import own_leaves, walk
from funcnn.core.paths import matches, tree_name
from funcnn.core.rewrite import swap_leaves
from funcnn.layers import Embedding, Linear
from funcnn.models.imported.model import Pretrained
from funcnn.sharding import parallelize
from funcnn.sharding.meshes import auto_twin, named
from funcnn.sharding.styles import Style


def tensor_parallel(model: Pretrained, mesh: Mesh, axis: str) -> Module:
    """The model with the weights split that its plan splits. XLA adds whatever communication that needs."""
    _, module = model.origin()
    plan, experts = (getattr(module, name, None) or {} for name in ("tp_plan", "ep_plan"))
    layers = {tree_name(path): layer for path, layer in walk(model)}
    tables = {id(vars(layer).get("weight")) for layer in layers.values() if not isinstance(layer, Linear)}
    output = module.get_output_embeddings() if plan else None
    styles: dict[str, Style] = {}
    for name, layer in layers.items():
        style = next((style for glob, style in plan.items() if matches(name, glob)), "")
        if isinstance(layer, Embedding) and style.startswith("embedding"):
            styles[name] = "vocab"
        elif isinstance(layer, Linear) and "colwise" in style:
            gives_logits = id(layer.weight) in tables or module.get_submodule(name) is output
            styles[name] = "vocab" if gives_logits else "column"
        elif isinstance(layer, Linear) and "rowwise" in style:
            styles[name] = "row"

    # Experts are most of such a model's weights, and are stacked along their first dimension.
    stacked = [glob for glob, style in experts.items() if style == "grouped_gemm"]
    placement = named(auto_twin(mesh), (axis,))
    swaps = {
        id(leaf): leaf.with_(placement=placement)
        for name, layer in layers.items()
        for key, leaf in own_leaves(layer)
        if any(matches(f"{name}.{key}", glob) for glob in stacked) and leaf.shape[0] % mesh.shape[axis] == 0
    }
    return swap_leaves(parallelize(model, mesh, styles, axis=axis), swaps)
