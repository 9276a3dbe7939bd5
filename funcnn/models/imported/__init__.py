"""Models that have no family of ours: transformers or timm builds them, and `interop` imports them.

- `library`, `transformers_models`, `timm_models`: from a configuration to a PyTorch module and its keys.
- `skeleton`: that module without its weights, and the initial values of one parameter.
- `model`, `caches`, `whisper`: the funcnn model, and how it generates.
- `weights`, `conversions`: between a checkpoint's tensors and the model's.
- `parallel`, `blocks`: its tensor-parallel plan, and the layers that `remat=` recomputes.

Only this file, `library`, `model`, `weights`, `parallel` and `blocks` can be imported without PyTorch.
"""

from funcnn.models.imported.blocks import blocks_of
from funcnn.models.imported.library import in_transformers
from funcnn.models.imported.model import Pretrained, configured, root_of
from funcnn.models.imported.parallel import tensor_parallel
from funcnn.models.imported.weights import exported, fitted, parameter_types

__all__ = [
    "Pretrained",
    "blocks_of",
    "configured",
    "exported",
    "fitted",
    "in_transformers",
    "parameter_types",
    "root_of",
    "tensor_parallel",
]
