"""What `from_pretrained` needs to know about a family of models, and the parts that the families share."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from funcnn import functional as F
from funcnn import init
from funcnn import layers as nn
from funcnn.checkpoint.export import Tensor
from funcnn.checkpoint.files import Location
from funcnn.core import Module, Param
from funcnn.models.config import Config, Override


def with_labels(config: Config, count: int) -> Config:
    """A configuration for `count` classes. If it has that many already, they keep their names."""
    if config.get("id2label") and config.num_labels == count:
        return config
    names = {f"LABEL_{index}": index for index in range(count)}
    config = config.without("num_labels", "_num_labels", "problem_type")
    return config.with_(id2label={str(index): name for name, index in names.items()}, label2id=names)


@dataclasses.dataclass(frozen=True)
class Family:
    """How a family's checkpoints on the Hub map to its models.

    Attributes:
        architectures: The model classes, under their names in `config.json`. The first is the default.
        classifier: The name of the one that `num_labels=` asks for. Without one, the classifier is imported.
        text_head: The name that asks for the one model here, where that is only the text part of its
            architecture. The architecture's own name then asks for the whole, which is imported.
        covers: Whether a configuration is one for these models. Another is imported.
        prefix: Where a model with a head keeps the body. A checkpoint of the body alone lacks this prefix.
        spare: Globs of stale buffers and of other heads. One that matches no key of the model is dropped.
        head: Globs of the keys that start afresh when the user asks for a head that the checkpoint lacks.
        optional: Globs of the keys that start afresh, with a warning, when the checkpoint lacks them.
        parallel: `parallelize`'s rules, of which those that match nothing are left out. Or a function that
            gives, by glob of a model's layers, how each one's weight is split.
        parallel_when_imported: Whether the rules also serve an imported head, in place of its own plan.
        aliases: transformers' other names for options.
        tokens: The ids of special tokens that a configuration need not name.
        complete: Spells out defaults that depend on the configuration as it was written.
        override: Applies changes to a configuration in which one option could hide another.
        untie: Sets the configuration of a model whose output layer has a weight of its own.
        adapt: Completes the configuration with what only the tensors show.
        file_key: The checkpoint's name for a key of the model.
        from_file: Brings the tensors of a checkpoint that is stored in another way to those names.
        to_file: The tensors of an export, from those under these names and the folder that the model came from.
        file_config: The configuration of an export, where `complete` has rearranged it.
        relabel: Sets the number of classes in a configuration.
    """

    architectures: Mapping[str, Callable[[Config], Module]]
    classifier: str = ""
    text_head: str = ""
    covers: Callable[[Config], bool] = lambda config: True
    prefix: str = ""
    spare: tuple[str, ...] = ()
    head: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    parallel: Mapping[str, Any] | Callable[[Module], Mapping[str, PartitionSpec]] = dataclasses.field(
        default_factory=dict
    )
    parallel_when_imported: bool = True
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    tokens: Mapping[str, int] = dataclasses.field(default_factory=dict)
    complete: Callable[[Config], Config] = lambda config: config
    override: Override | None = None
    untie: Callable[[Config], Config] = lambda config: config.with_(tie_word_embeddings=False)
    adapt: Callable[[Config, Mapping[str, Any]], Config] = lambda config, tensors: config
    file_key: Callable[[str], str] = lambda key: key
    from_file: Callable[[Mapping[str, Any]], Mapping[str, Any]] = lambda tensors: tensors
    to_file: Callable[[dict[str, Tensor], Location | None], dict[str, Tensor]] = lambda tensors, source: (
        tensors
    )
    file_config: Callable[[Config], Config] = lambda config: config
    relabel: Callable[[Config, int], Config] = with_labels


_TANH_GELUS = ("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh")
_ACTIVATIONS: dict[str, Callable[[], Module]] = {
    **dict.fromkeys(("gelu", "gelu_python"), nn.GELU),
    **dict.fromkeys(_TANH_GELUS, partial(nn.GELU, approximate="tanh")),
    **dict.fromkeys(("silu", "swish"), nn.SiLU),
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "leaky_relu": nn.LeakyReLU,
    "hardswish": nn.Hardswish,
    "mish": nn.Mish,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "linear": nn.Identity,
}


def activation(name: str) -> Module:
    """The activation layer that a configuration names."""
    if name not in _ACTIVATIONS:
        known = ", ".join(sorted(_ACTIVATIONS))
        raise NotImplementedError(f"the activation {name!r} is not implemented. These are: {known}.")
    return _ACTIVATIONS[name]()


def dense(inputs: int, outputs: int, std: float, bias: bool = True, transposed: bool = False) -> nn.Linear:
    """A `Linear` that starts as in transformers: normal weights and a zero bias."""
    layer = nn.Linear(inputs, outputs, bias, transposed=transposed)
    weight = Param(layer.weight.shape, init.normal(0.0, std))
    return layer.with_(weight=weight, bias=Param((outputs,), init.zeros) if bias else None)


@dataclasses.dataclass(frozen=True)
class _Scaled:
    """Another initialiser's values times `factor`."""

    draw: Callable[..., Array]
    factor: float

    def __call__(self, *arguments: Any) -> Array:
        return self.draw(*arguments) * self.factor


def table(rows: int, width: int, std: float, padding_idx: int | None = None) -> nn.Embedding:
    """An `Embedding` that starts with a deviation of `std`, and with zeros in its padding row."""
    layer = nn.Embedding(rows, width, padding_idx)
    draw = init.normal(0.0, std) if padding_idx is None else _Scaled(layer.weight.init, std)
    return layer.with_(weight=Param((rows, width), draw))


def output_layer(embedding: nn.Embedding, tied: bool, std: float, bias: bool = False) -> nn.Linear:
    """The projection back onto the vocabulary of `embedding`."""
    layer = dense(embedding.embedding_dim, embedding.num_embeddings, std, bias)
    return layer.with_(weight=embedding.weight) if tied else layer


def head_width(width: int, heads: int) -> int:
    """The features of each head, when `heads` of them share `width`."""
    if heads <= 0 or width % heads:
        raise ValueError(f"expected a number of attention heads that divides the width {width}, got {heads}.")
    return width // heads


def split_heads(x: Array, width: int) -> Array:
    """From `(batch, length, heads * width)` to `(batch, heads, length, width)`."""
    return x.reshape(*x.shape[:2], x.shape[2] // width, width).swapaxes(1, 2)


def merge_heads(x: Array) -> Array:
    """From `(batch, heads, length, width)` to `(batch, length, heads * width)`."""
    batch, heads, length, width = x.shape
    return x.swapaxes(1, 2).reshape(batch, length, heads * width)


class Attend(Module):
    """`F.scaled_dot_product_attention` on `(batch, heads, length, width)`, with dropout while training."""

    def __init__(self, dropout: float, scale: float | None = None, softcap: float | None = None) -> None:
        if not 0 <= dropout <= 1:
            raise ValueError(f"expected an attention dropout between 0 and 1, got {dropout}.")
        self.dropout = dropout
        self.scale = scale
        self.softcap = softcap

    def forward(self, q: Array, k: Array, v: Array, mask: Array | None, is_causal: bool = False) -> Array:
        return merge_heads(self.prepared(q, k, v, mask)(is_causal=is_causal))

    def prepared(self, q: Array, k: Array, v: Array, mask: Array | None) -> Callable[..., Array]:
        """The attention as a function of its other options. It has its key, so a `lax.switch` can call it."""
        dropout = self.dropout if self.training else 0.0
        rng = self.next_rng() if dropout else None
        grouped = q.shape[1] != k.shape[1]
        return partial(
            F.scaled_dot_product_attention,
            q,
            k,
            v,
            mask,
            dropout,
            scale=self.scale,
            enable_gqa=grouped,
            rng=rng,
            softcap=self.softcap,
        )


def check_tokens(input_ids: ArrayLike, max_length: int | None, name: str = "input_ids") -> tuple[int, int]:
    """The batch size and length of token ids. Raises if they are longer than the model allows."""
    shape = jnp.shape(input_ids)
    if len(shape) != 2 or shape[1] == 0:
        raise ValueError(
            f"expected {name} of shape (batch, length) with at least one token, got {shape}. "
            f"For one sequence, pass {name}[None]."
        )
    if max_length is not None and shape[1] > max_length:
        raise ValueError(
            f"expected at most {max_length} tokens, the longest input this model allows, got {shape[1]}. "
            "Truncate or split the text."
        )
    return shape[0], shape[1]


def padding_mask(
    mask: ArrayLike | None, shape: tuple[int, ...], name: str = "attention_mask"
) -> Array | None:
    """A tokenizer's mask of ones and zeros as booleans of shape `(batch, 1, 1, length)`."""
    if mask is None:
        return None
    if jnp.shape(mask) != shape:
        raise ValueError(f"expected an {name} of the ids' shape {shape}, got {jnp.shape(mask)}.")
    return (jnp.asarray(mask) != 0)[:, None, None, :]


def last_where(x: Array, condition: Array) -> Array:
    """For each row of `x`, `(batch, length, features)`, the features at the last place where `condition` holds."""
    places = jnp.argmax(jnp.arange(x.shape[1]) * condition, axis=1)
    return jnp.take_along_axis(x, places[:, None, None], axis=1)[:, 0]
