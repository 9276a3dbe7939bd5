"""Sampling, beams and streams, on users' own models whose right answers are known."""

import contextlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcnn as fn
from funcnn.models import Stop, generate, generation, generation_loops
from funcnn.models.generation_steps import compiled_steps


class Bigram(fn.Module):
    """A user's own model: the next token depends on the last one alone, and its cache counts the steps."""

    traces = []  # noqa: RUF012

    def __init__(self, size=4, **options):
        self.config = fn.models.Config(options)
        self.table = fn.Embedding(size, size)

    def prefill(self, input_ids, attention_mask, length):
        self.traces.append("prefill")
        return self.table(input_ids[:, -1]), jnp.zeros((), int)

    def decode(self, tokens, cache):
        self.traces.append("decode")
        return self.table(tokens), cache + 1


CHANCES = np.array([0.1, 0.2, 0.3, 0.4], np.float32)
BIGRAM = {"table": {"weight": np.log(np.tile(CHANCES, (4, 1)))}}


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 0.5}, CHANCES**2),
        ({"top_k": 2}, [0, 0, 3, 4]),
        ({"top_p": 0.8}, [0, 2, 3, 4]),
        ({"min_p": 0.6}, [0, 0, 3, 4]),
        ({"do_sample": True, "top_k": 2, "suppress_tokens": (3,)}, [0, 2, 3, 0]),
        ({"temperature": 0, "top_k": 3}, [0, 0, 0, 1]),
    ],
)
def test_samples_follow_the_distribution_and_the_key(options, weights):
    def draw(seed):
        return generate(Bigram(), BIGRAM, np.zeros((100, 1), int), 60, rng=jax.random.key(seed), **options)[
            :, 1:
        ]

    tokens = draw(0)
    np.testing.assert_allclose(
        np.bincount(tokens.ravel(), minlength=4) / tokens.size, weights / np.sum(weights), atol=0.02
    )
    np.testing.assert_array_equal(tokens, draw(0))
    if options.get("temperature") != 0:
        assert (tokens != draw(1)).any() and (tokens[:, 0] != tokens[:, 1]).any()


@pytest.mark.parametrize(
    ("stored", "given", "weights"),
    [
        ({"do_sample": True}, {}, CHANCES),
        ({"do_sample": True, "top_k": 2, "temperature": 0.5}, {}, [0, 0, 9, 16]),
        ({"do_sample": True, "top_k": 2, "top_p": 0.8}, {"top_k": 0}, [0, 2, 3, 4]),
        ({"do_sample": True, "min_p": 0.6}, {}, [0, 0, 3, 4]),
        ({"top_k": 2}, {"temperature": 1.0}, [0, 0, 3, 4]),
        ({"top_k": 2}, {}, [0, 0, 0, 1]),
        ({"do_sample": True}, {"rng": None}, [0, 0, 0, 1]),
        ({"do_sample": True, "top_k": 2}, {"do_sample": False}, [0, 0, 0, 1]),
    ],
)
def test_given_a_key_it_samples_as_the_checkpoint_says(stored, given, weights):
    options = {"rng": jax.random.key(0), **given}
    tokens = generate(Bigram(**stored), BIGRAM, np.zeros((100, 1), int), 60, **options)[:, 1:]
    np.testing.assert_allclose(
        np.bincount(tokens.ravel()) / tokens.size, weights / np.sum(weights), atol=0.02
    )


def test_a_checkpoint_that_samples_and_names_no_top_k_has_transformers_50():
    params = {"table": {"weight": np.tile(np.linspace(0.1, 0, 60, dtype=np.float32), (60, 1))}}
    tokens = generate(Bigram(60, do_sample=True), params, np.zeros((100, 1), int), 20, rng=jax.random.key(0))
    assert set(tokens.ravel()) == set(range(50))


def test_prompts_of_similar_length_share_a_compilation():
    Bigram.traces.clear()
    for length, count in [(3, 5), (17, 30), (32, 2)]:
        generate(Bigram(), BIGRAM, np.ones((7, length), int), count, top_p=count / 40, rng=jax.random.key(0))
    assert Bigram.traces == ["prefill", "decode"]


def test_a_stream_stops_the_rows_that_it_names():
    answers = iter([True, Stop([True, False]), None, Stop()])
    tokens = generate(Bigram(), BIGRAM, [[1], [2]], 30, pad_token_id=0, stream=lambda _: next(answers))
    assert tokens.tolist() == [[1, 3, 3, 0, 0], [2, 3, 3, 3, 3]]
    with pytest.raises(ValueError, match="one boolean for each of the 2 rows"):
        generate(Bigram(), BIGRAM, [[1], [2]], stream=lambda _: Stop([1]))


@pytest.mark.parametrize("num_beams", [1, 2])
def test_steps_need_nothing_from_the_host_and_run_ahead_of_it(num_beams, monkeypatch):
    monkeypatch.setattr(generation_loops, "_AHEAD_ON_CPU", generation_loops._AHEAD)
    events, (prefill, decode), get = [], compiled_steps(Bigram(), BIGRAM, 1), jax.device_get

    def watched(*arguments, **named):
        events.append("step")
        guard.enter_context(jax.transfer_guard_host_to_device("disallow_explicit"))
        return decode(*arguments, **named)

    monkeypatch.setattr(generation, "compiled_steps", lambda *_: (prefill, watched))
    monkeypatch.setattr(jax, "device_get", lambda tree: events.append("read") or get(tree))
    with contextlib.ExitStack() as guard:
        options = {"num_beams": num_beams, "no_repeat_ngram_size": 2, "min_new_tokens": 2}
        generate(Bigram(), jax.device_put(BIGRAM), [[1]], 8, **options)
    assert events[:7] == ["step"] * 4 + ["read", "step", "read"]


class Sums(Bigram):
    """Its cache has the rows in its second dimension: the sum of each row's tokens."""

    def prefill(self, input_ids, attention_mask, length):
        return self.decode(input_ids[:, -1], jnp.zeros((2, len(input_ids)), int))

    def decode(self, tokens, cache):
        return self.table((cache[1] + tokens) % 4), cache + tokens


def test_enough_beams_find_the_likeliest_texts_of_a_users_model():
    table = np.asarray(jax.nn.log_softmax(np.random.default_rng(0).standard_normal((4, 4), np.float32)))
    texts = np.array([(1, *text) for text in itertools.product(range(4), repeat=3)])
    scores = table[texts.cumsum(1)[:, :-1] % 4, texts[:, 1:]].sum(1)
    columns, options = [], {"num_beams": 16, "num_return_sequences": 5, "return_log_probs": True}
    tokens, got = generate(Sums(), {"table": {"weight": table}}, [[1]], 3, stream=columns.append, **options)
    np.testing.assert_allclose(got.sum(1), -np.sort(-scores)[:5], rtol=1e-5)
    np.testing.assert_allclose(got, table[tokens.cumsum(1)[:, :-1] % 4, tokens[:, 1:]], rtol=1e-5)
    np.testing.assert_array_equal(np.stack(columns, 1), tokens[:, 1:])


def test_sampled_beams_are_the_best_of_draws_without_replacement():
    chances = np.arange(1, 6) / 15
    params, want = {"table": {"weight": np.log(np.tile(chances, (5, 1)), dtype=np.float32)}}, np.zeros(5)
    # Two beams draw four of the five tokens.
    for order in itertools.permutations(range(5), 4):
        drawn = chances[list(order)]
        want[sorted(order)[-2]] += np.prod(drawn / (1 - drawn.cumsum() + drawn))
    options = {"num_beams": 2, "num_return_sequences": 2, "do_sample": True, "rng": jax.random.key(0)}
    second = generate(Bigram(5), params, np.zeros((4000, 1), int), 1, **options)[1::2, 1]
    np.testing.assert_allclose(np.bincount(second, minlength=5) / 4000, want, atol=0.02)


@pytest.mark.parametrize("num_beams", [1, 2])
def test_a_row_that_has_no_token_left_raises(num_beams):
    with pytest.raises(ValueError, match="no token is left"):
        generate(
            Bigram(), BIGRAM, [[1]], 8, num_beams=num_beams, no_repeat_ngram_size=2, suppress_tokens=range(4)
        )
    with pytest.raises(FloatingPointError, match="NaN"):
        params = {"table": {"weight": np.full((4, 4), np.nan, np.float32)}}
        generate(Bigram(), params, [[1]], 8, num_beams=num_beams, no_repeat_ngram_size=2, min_new_tokens=2)


def test_no_new_tokens_gives_the_prompt():
    assert generate(Bigram(), BIGRAM, [[1, 2]], 0).tolist() == [[1, 2]]


def test_misuse_raises():
    with pytest.raises(TypeError, match="prefill and decode"):
        generate(fn.Linear(2, 2), {}, [[1]])
    with pytest.raises(TypeError, match=r"outside jax\.jit"):
        jax.jit(lambda params: generate(Bigram(), params, [[1]]))(BIGRAM)
    with pytest.raises(ValueError, match="at most 2 tokens"):
        fn.models.KVCache(2).append(np.ones((1, 1, 3, 4)), np.ones((1, 1, 3, 4)))
