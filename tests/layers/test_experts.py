"""`MixtureOfExperts` on one device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcnn as fn
import funcnn.functional as F
from tests.data import normal
from tests.forms import assert_same_values, plain, scratch_bytes
from tests.oracle import torch

KEY = jax.random.key(0)
X = normal(3, 7, 8)


def noisy(model):
    """Parameters that are nowhere zero, made without compiling."""
    leaves, tree = jax.tree.flatten(jax.eval_shape(model.init, KEY))
    return tree.unflatten([normal(*leaf.shape, seed=i) / 3 for i, leaf in enumerate(leaves)])


def differentiated(function):
    def run(*args):
        y, pullback = jax.vjp(function, *args)
        return y, *pullback(jnp.asarray(normal(*y.shape, seed=9), y.dtype))

    return jax.jit(run)


def with_gradients(function, *args):
    return differentiated(function)(*args)


def twin_of(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_experts_per_tok": 2, "experts_implementation": "eager"}
    if family == "mixtral":
        config = transformers.MixtralConfig(intermediate_size=6, num_local_experts=5, **sizes)
        return transformers.models.mixtral.modeling_mixtral.MixtralSparseMoeBlock(config)
    config = transformers.Qwen3MoeConfig(
        moe_intermediate_size=6, num_experts=5, norm_topk_prob=False, **sizes
    )
    return transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeSparseMoeBlock(config)


def fused(params):
    """As transformers holds a layer's weights in memory."""
    gate, up, down = (params["experts"][f"{name}_proj"]["weight"] for name in ("gate", "up", "down"))
    return {
        "gate.weight": params["gate"]["weight"],
        "experts.gate_up_proj": np.concatenate([gate, up], 1),
        "experts.down_proj": down,
    }


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_outputs_and_gradients_are_those_of_transformers(family):
    twin, model = twin_of(family), fn.MixtureOfExperts(8, 6, 5, 2, normalize=family == "mixtral")
    params = noisy(model)
    twin.load_state_dict({key: torch.tensor(value) for key, value in fused(params).items()})
    run = differentiated(model.apply)
    # In the second input all tokens choose alike, which a layer with a capacity would drop.
    for inputs in (X, X / 100 + X[0, 0]):
        x = torch.tensor(inputs, requires_grad=True)
        twin.zero_grad()
        (expected := twin(x)).backward(torch.tensor(normal(*X.shape, seed=9)))
        y, g_params, g_x = run(params, inputs)
        gradients = {key: value.grad for key, value in twin.named_parameters()}
        assert_same_values((y, fused(g_params), g_x), (expected.detach(), gradients, x.grad), 1e-5)


@pytest.mark.parametrize("mask", [None, np.tri(3, 7, 3, dtype=np.int32)], ids=["whole", "padded"])
def test_the_balancing_loss_is_that_of_transformers(mask):
    theirs = pytest.importorskip("transformers.models.mixtral.modeling_mixtral").load_balancing_loss_func
    logits = normal(2, 3, 7, 5)
    tensor = torch.tensor(logits, requires_grad=True)
    expected = theirs(tuple(tensor.flatten(1, 2)), 5, 2, None if mask is None else torch.tensor(mask))
    expected.backward()
    ours = jax.jit(jax.value_and_grad(lambda logits: F.load_balancing_loss(list(logits), 2, mask)))(logits)
    assert_same_values(ours, (expected.detach(), tensor.grad), 1e-6)


def test_a_batch_of_padding_has_no_balancing_loss():
    def loss(logits):
        return F.load_balancing_loss([logits], 2, np.zeros(3))

    assert_same_values(jax.jit(jax.value_and_grad(loss))(np.full((3, 4), np.nan)), (0, np.zeros((3, 4))))


def test_router_logits_come_out_of_scan_and_remat_beside_captured_outputs():
    layer = fn.MixtureOfExperts(8, 6, 4, 2)
    listed = fn.Sequential(*(fn.MixtureOfExperts(8, 6, 4, 2) for _ in range(2)))
    scanned = fn.capture(fn.Scan(fn.Remat(layer), 2), "*.gate")
    stacked = noisy(scanned)
    apart, _ = fn.checkpoint.load_state_dict(listed, fn.checkpoint.state_dict(scanned, stacked))

    def loss(params, model):
        output, logits = model.apply(params, X, method=fn.with_router_logits)
        return F.load_balancing_loss(logits, 2), (output, logits)

    run = jax.jit(jax.value_and_grad(loss, has_aux=True), static_argnums=1)
    (value, ((_, captured), logits)), gradient = run(stacked, scanned)
    (expected, _), gradients = run(apart, listed)
    assert list(captured) == ["0.gate", "1.gate"]
    assert_same_values(list(captured.values()), logits)
    assert np.any(gradient["gate"]["weight"])
    assert_same_values(
        (value, gradient), (expected, jax.tree.map(lambda *each: np.stack(each), *gradients.values()))
    )


def test_a_file_has_a_tensor_for_each_expert(tmp_path):
    model = fn.Scan(fn.MixtureOfExperts(8, 6, 4, 2, names=("w1", "w3", "w2")), 2)
    params = noisy(model)
    fn.checkpoint.save(tmp_path, model, params)
    tensors = fn.checkpoint.read(tmp_path)
    assert len(tensors) == 2 * (1 + 4 * 3)
    np.testing.assert_array_equal(tensors["1.experts.3.w2.weight"], params["experts"]["w2"]["weight"][1, 3])
    assert_same_values(fn.checkpoint.load(tmp_path, model)[0], params, 0)


def test_adapters_on_experts_train_alone_and_merge():
    model = fn.lora(fn.MixtureOfExperts(8, 6, 4, 2), ["*.up_proj", "*.down_proj"], rank=2)
    params = noisy(model)
    assert fn.checkpoint.state_dict(model, params)["experts.3.up_proj.lora_A.weight"].shape == (2, 8)
    y, gradients, _ = with_gradients(model.apply, params, X)
    moved = {key for key, value in fn.checkpoint.state_dict(model, gradients).items() if np.any(value)}
    assert len(moved) == 4 * 2 * 2
    assert all("lora_" in key for key in moved)
    merged, weights = fn.merge_lora(model, params)
    assert_same_values(jax.jit(merged.apply)(weights, X), y, 1e-5)


def test_an_adapters_dropout_does_not_depend_on_the_tiles():
    model = fn.lora(fn.MixtureOfExperts(8, 6, 4, 2), "*.down_proj", rank=2, dropout=0.5)
    params, x = noisy(model), np.broadcast_to(X[0, 0], (16, 8))

    def dropped(params):
        return model.apply(params, x, train=True, rng=KEY)

    ours = with_gradients(dropped, params)
    assert len(np.unique(ours[0], axis=0)) > 8
    assert_same_values(ours, with_gradients(plain(dropped), params))


def test_jitter_scales_the_input_in_training_only():
    model = fn.MixtureOfExperts(8, 2, 8, 1, jitter=0.25)
    params = noisy(model) | {"gate": {"weight": np.eye(8, dtype=np.float32)}}

    def ratio(train):
        return model.apply(params, X, train=train, rng=KEY, method=fn.with_router_logits)[1][0] / X

    still, shaken = jax.device_get(jax.jit(lambda: (ratio(False), ratio(True)))())
    np.testing.assert_allclose(still, 1, 1e-6)
    assert 0.75 <= shaken.min() < 0.8
    assert 1.2 < shaken.max() <= 1.25


def test_autocast_narrows_the_experts_and_not_their_gradients():
    model = fn.MixtureOfExperts(8, 6, 2, 2)
    params = noisy(model)
    y, gradients, g_x = with_gradients(fn.autocast(model, jnp.bfloat16).apply, params, X)
    assert y.dtype == jnp.bfloat16
    assert {leaf.dtype.name for leaf in jax.tree.leaves((gradients, g_x))} == {"float32"}
    assert_same_values((y, gradients, g_x), with_gradients(model.apply, params, X), 0.03)


def test_a_broken_expert_spoils_only_its_own_tokens():
    model = fn.MixtureOfExperts(8, 6, 4, 1)
    params = noisy(model)
    params["experts"]["up_proj"]["weight"][3] = np.nan
    spoiled = (X @ params["gate"]["weight"].T).argmax(-1) == 3
    for y in jax.jit(lambda: (model.apply(params, X), plain(model.apply)(params, X)))():
        np.testing.assert_array_equal(np.isnan(y).any(-1), spoiled)


def test_one_token_needs_room_for_a_few_experts_only():
    model = fn.MixtureOfExperts(64, 64, 64, 2, dtype=jnp.bfloat16)
    params, x = jax.eval_shape(model.init, KEY), jax.ShapeDtypeStruct((64,), jnp.bfloat16)
    assert scratch_bytes(model.apply, params, x) < 3 * (3 * 64 * 64 * 4)


def captured_inside():
    model = fn.capture(fn.MixtureOfExperts(8, 6, 4, 2), "*.up_proj")
    jax.eval_shape(model.apply, noisy(model), X)


def too_narrow():
    model = fn.MixtureOfExperts(4, 6, 4, 2)
    jax.eval_shape(model.apply, noisy(model), X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fn.MixtureOfExperts(8, 6, 4, 5), "top_k from 1 to the 4 experts"),
        (lambda: fn.MixtureOfExperts(8, 6, 4, 2, jitter=-1), "jitter from 0 to 1"),
        (lambda: fn.MixtureOfExperts(8, 6, 4, 2, activation=F.gelu), "a module as the activation"),
        (lambda: fn.MixtureOfExperts(8, 6, 4, 2, names=("a", "b", "a")), "three different names"),
        (lambda: F.load_balancing_loss([], 2), "one shape .* got none"),
        (lambda: F.load_balancing_loss(X, 2), "a list with each layer's"),
        (lambda: F.load_balancing_loss([X], 2, np.ones(7)), r"attention_mask of shape \(3, 7\)"),
        (captured_inside, "cannot be captured inside an expert"),
        (too_narrow, "expected 4 features"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        call()
