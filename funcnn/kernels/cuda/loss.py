"""Finishes the gradient of a language model's head before the layers' backward pass starts.

Left alone, XLA sums it over the devices after that pass, and each holds the whole matrix until then.
"""

from jax import lax

from funcnn.ops.projected_loss import together

together.register("cuda", backward=lambda _, gradients, __: (lax.optimization_barrier(gradients),))
