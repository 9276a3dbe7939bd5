"""Activations and softmax."""

from typing import Any

from jax import Array

from funcnn import functional as F
from funcnn.interop.torch_import.registry import aten, rule

_SAME_NAME = """relu relu6 gelu silu mish selu celu glu prelu hardtanh hardsigmoid hardswish hardshrink softshrink
    leaky_relu softplus threshold"""
for _name in _SAME_NAME.split():
    rule(getattr(aten, _name))(getattr(F, _name))

rule(aten.sigmoid, promote=True)(F.sigmoid)
rule(aten.tanh, promote=True)(F.tanh)
rule(aten.log_sigmoid)(F.logsigmoid)
rule(aten.softmax.int)(lambda x, dim, dtype: F.softmax(x, dim, dtype=dtype))
rule(aten.log_softmax.int)(lambda x, dim, dtype: F.log_softmax(x, dim, dtype=dtype))


@rule(aten.elu)
def elu(x: Array, alpha: float, scale: float, input_scale: float) -> Any:
    return F.elu(x, alpha) if scale == input_scale == 1 else NotImplemented
