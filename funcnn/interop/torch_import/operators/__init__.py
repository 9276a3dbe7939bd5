"""The rules and rewrites of PyTorch's operators, one family a file. Importing a file registers them.

An operator needs an entry only if PyTorch cannot decompose it, or if `funcnn.functional` or JAX has it whole.
"""

from funcnn.interop.torch_import.operators import (  # noqa: F401
    activation,
    attention,
    convolution,
    creation,
    elementwise,
    embedding,
    factoring,
    fourier,
    indexing,
    loss,
    norm,
    pooling,
    products,
    random,
    recurrent,
    reduction,
    sampling,
    scalars,
    scattering,
    shape,
    solving,
    sorting,
    special,
)
