"""The step in Flax, with cuDNN's attention. It uses Linen, which has Flax's FP8: delayed scaling."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT

from benchmarks.card import llama, with_jax

OPTIMIZER = optax.chain(
    optax.clip_by_global_norm(llama.CLIP), optax.adamw(llama.RATE, weight_decay=llama.DECAY)
)
Norm = partial(nn.RMSNorm, llama.EPSILON, dtype=jnp.bfloat16)


class Block(nn.Module):
    size: llama.Size
    fp8: bool

    @nn.compact
    def __call__(self, x):
        def project(name, x):
            product = nn.Fp8DirectDotGeneralOp if self.fp8 else None
            features = self.size.projections[name][0]
            return nn.Dense(features, False, jnp.bfloat16, dot_general_cls=product, name=name)(x)

        def rotate(x):
            cos, sin = (table[:, None] for table in llama.rotations(self.size))
            a, b = jnp.split(x, 2, -1)
            return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)

        y = Norm()(x)
        q, k, v = (project(name, y).reshape(*x.shape[:2], -1, self.size.head) for name in "qkv")
        kernel = "cudnn" if jax.default_backend() == "gpu" else "xla"
        y = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True, implementation=kernel)
        x = x + project("o", y.reshape(x.shape))
        y = Norm()(x)
        return x + project("down", nn.silu(project("gate", y)) * project("up", y))


class Llama(nn.Module):
    size: llama.Size
    fp8: bool

    @nn.compact
    def __call__(self, ids):
        """The loss. The last position has no label; cutting it off would give the head's product an odd size."""
        table = self.param("embed", nn.initializers.zeros, (self.size.vocabulary, self.size.width))
        x = table[ids]
        for index in range(self.size.depth):
            x = Block(self.size, self.fp8, name=str(index))(x)
        logits = (Norm()(x) @ table.astype(jnp.bfloat16).T).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.roll(ids, -1, 1))[:, :-1].mean()


def update(model, run, ids):
    """Flax returns FP8's new scales and histories as their gradients."""
    variables, moments = run
    loss, grads = jax.value_and_grad(model.apply)(variables, ids)
    changes, moments = OPTIMIZER.update(grads["params"], moments, variables["params"])
    return (grads | {"params": optax.apply_updates(variables["params"], changes)}, moments), {"loss": loss}


class Trainer(with_jax.Trainer):
    def __init__(self, size, fp8):
        super().__init__(size)
        model = Llama(size, fp8)

        def fill(path, leaf):
            match [part.key for part in path]:
                case ["params", "embed"]:
                    return with_jax.weight(size, "embed", leaf.shape)
                case ["params", index, name, "kernel"]:
                    return with_jax.weight(size, f"{index}.{name}", leaf.shape[::-1]).T
                case [collection, *_, name] if collection == OVERWRITE_WITH_GRADIENT and "history" in name:
                    return jnp.zeros(leaf.shape)
            return jnp.ones(leaf.shape)

        variables = jax.tree.map_with_path(fill, jax.eval_shape(model.init, jax.random.key(0), self.ids))
        self.run = variables, OPTIMIZER.init(variables["params"])
        options = {"xla_gpu_enable_triton_gemm": False} if fp8 else None  # As funcnn compiles its FP8 steps.
        self.update = jax.jit(partial(update, model), donate_argnums=0, compiler_options=options)
