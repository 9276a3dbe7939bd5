"""Faster forms of the operations in `funcnn.ops`, a folder for each platform. Importing them registers them."""

from funcnn.kernels import cpu, cuda, grouped, grouped_convolution, routing, tpu

__all__ = ["cpu", "cuda", "grouped", "grouped_convolution", "routing", "tpu"]
