"""PyTorch's layers that funcnn has too."""

import inspect
from typing import Any

import torch

from funcnn import functional as F
from funcnn import layers
from funcnn.core import Module

_ACTIVATIONS = {torch.nn.functional.relu: F.relu, torch.nn.functional.gelu: F.gelu}
# PyTorch's settings that change the maths and that funcnn's layers lack.
_LACKING = ("max_norm", "scale_grad_by_freq")


def counterpart(module: torch.nn.Module, children: dict[str, Any]) -> Module | None:
    """funcnn's layer with the settings of `module`, if it has one. `children` are the converted submodules."""
    kind = type(module)
    if (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D"):
        return layers.Linear(*module.weight.shape, transposed=True)
    if kind is torch.nn.modules.linear.NonDynamicallyQuantizableLinear:
        kind = torch.nn.Linear
    layer = getattr(layers, kind.__name__, None)
    if layer is None or kind is not getattr(torch.nn, kind.__name__, None):
        return None
    if any(getattr(module, name, None) for name in _LACKING):
        return None
    try:
        return layer(children) if kind in _BY_NAME else layer(**_arguments(module, layer, children))
    except (AttributeError, KeyError, TypeError, ValueError):
        # A setting or a name that the layer does not take. The module's own forward runs instead.
        return None


_BY_NAME = (torch.nn.Sequential, torch.nn.ModuleDict)


def _arguments(module: Any, layer: Any, children: dict[str, Any]) -> dict[str, Any]:
    if isinstance(module, torch.nn.ModuleList):
        return {"modules": children.values()}
    known = dict(vars(module))
    known["bias"] = known.get("bias", getattr(module, "bias", None) is not None)
    if isinstance(module, torch.nn.MultiheadAttention):
        known |= {"bias": module.in_proj_bias is not None, "add_bias_kv": module.bias_k is not None}
    if isinstance(module, torch.nn.TransformerEncoderLayer | torch.nn.TransformerDecoderLayer):
        known |= {
            "d_model": module.linear1.in_features,
            "nhead": module.self_attn.num_heads,
            "dim_feedforward": module.linear1.out_features,
            "dropout": module.dropout.p,
            "activation": _ACTIVATIONS[module.activation],
            "layer_norm_eps": module.norm1.eps,
            "batch_first": module.self_attn.batch_first,
            "bias": module.linear1.bias is not None,
        }
    if isinstance(module, torch.nn.TransformerEncoder | torch.nn.TransformerDecoder):
        known |= dict.fromkeys(("encoder_layer", "decoder_layer"), children["layers"][0])
        known |= {"norm": children.get("norm"), "enable_nested_tensor": False, "mask_check": False}
    if isinstance(module, torch.nn.Transformer):
        known |= {"custom_encoder": children["encoder"], "custom_decoder": children["decoder"]}
    if isinstance(module, torch.nn.TripletMarginWithDistanceLoss):
        known["distance_function"] = children["distance_function"]  # A plain function works only on tensors.
    if isinstance(module, torch.nn.modules.loss._Loss):
        known |= {
            name: None if t is None else t.detach().cpu().numpy() for name, t in module._buffers.items()
        }
    return {name: known[name] for name in inspect.signature(layer).parameters if name in known}
