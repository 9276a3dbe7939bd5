"""Attention on a TPU."""

from funcnn.kernels import attention_tiles

attention_tiles.register("tpu", attention_tiles.Products((1024, 1024)))
