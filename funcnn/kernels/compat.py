"""What differs between the versions of JAX that funcnn supports. No other file looks at the version."""

import jax

_VERSION = jax.__version_info__

# XLA:CPU's library convolution shares any image out between cores, and is fast from three channels.
CONVOLUTION_USES_ALL_CORES = _VERSION >= (0, 11)
# XLA:CPU keeps an `optimization_barrier` until it has fused.
BARRIER_STOPS_FUSION = _VERSION >= (0, 11, 1)
# Before, XLA summed a grouped convolution's weight gradient over mesh axes that only replicate the batch, too.
PARTITIONS_GROUPED_GRADIENTS = _VERSION >= (0, 12, 1)
