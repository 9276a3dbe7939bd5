"""The step in funcnn, as the manual writes it."""

import jax
import jax.numpy as jnp
import optax

import funcnn as fn
from benchmarks.card import llama, with_jax

OPTIMIZER = optax.chain(
    optax.clip_by_global_norm(llama.CLIP), fn.optim.adamw(llama.RATE, weight_decay=llama.DECAY)
)


def build(size, fp8):
    """The model and its step."""
    config = {
        "model_type": "llama",
        "vocab_size": size.vocabulary,
        "hidden_size": size.width,
        "intermediate_size": size.hidden,
        "num_hidden_layers": size.depth,
        "num_attention_heads": size.heads,
        "num_key_value_heads": size.groups,
        "max_position_embeddings": size.length,
        "rms_norm_eps": llama.EPSILON,
        "rope_theta": llama.THETA,
        "tie_word_embeddings": True,
    }
    model = fn.models.from_config(config, architecture="LlamaForCausalLM")
    if fp8:
        model = fn.fp8.convert_to_float8_training(model, "*_proj")
    model = fn.autocast(model, jnp.bfloat16)
    return model, fn.train_step(model, lambda model, ids: model.loss(ids), OPTIMIZER)


class Trainer(with_jax.Trainer):
    def __init__(self, size, fp8):
        super().__init__(size)
        model, self.update = build(size, fp8)

        def fill(path, leaf):
            if leaf.ndim == 1:
                return jnp.ones(leaf.shape)
            match [part.key for part in path]:
                case ["model", "layers", index, _, name, "weight"]:
                    return with_jax.weight(size, f"{index}.{name.removesuffix('_proj')}", leaf.shape)
            return with_jax.weight(size, "embed", leaf.shape)

        params = jax.tree.map_with_path(fill, jax.eval_shape(model.init, jax.random.key(0)))
        self.run = fn.TrainState.create(params, OPTIMIZER, state=model.init_state())
