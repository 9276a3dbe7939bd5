"""Normalisation."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jax import Array

from funcnn import functional as F
from funcnn.interop.torch_import.registry import Updated, aten, rule

rule(aten.layer_norm)(lambda x, shape, weight, bias, eps, _: F.layer_norm(x, shape, weight, bias, eps))
rule(aten.group_norm)(lambda x, groups, weight, bias, eps, _: F.group_norm(x, groups, weight, bias, eps))
rule(aten.rms_norm)(F.rms_norm)


def _tracking(function: Callable[..., Any], x: Array, weight: Any, bias: Any, *rest: Any) -> Any:
    mean, var, training, momentum, eps, _ = rest
    y, new_mean, new_var = function(x, mean, var, weight, bias, training, momentum, eps)
    tracks = training and new_mean is not None
    return Updated(y, {"running_mean": new_mean, "running_var": new_var}) if tracks else y


rule(aten.batch_norm)(partial(_tracking, F.batch_norm))
rule(aten.instance_norm)(partial(_tracking, F.instance_norm))
