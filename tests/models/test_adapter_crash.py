import jax
import numpy as np

import funcnn as fn
from tests.checkpoint.helpers import crash_states
from tests.data import normal


def test_after_a_crash_an_adapter_is_the_old_one_or_the_new(tmp_path, monkeypatch):
    base, key, x = fn.Sequential({"fc": fn.Linear(4, 4)}), jax.random.key(0), normal(2, 4)
    params, folder = base.init(key), tmp_path / "adapter"

    def adapted(alpha):
        model = fn.lora(base, "fc", rank=2, alpha=alpha)
        factors = {"lora_B": {"weight": normal(4, 2, seed=alpha)}}
        return model, model.init(key, reuse={"fc": params["fc"] | factors})

    old, new = adapted(1), adapted(8)
    fn.models.save_adapter(folder, *old)
    seen = set()
    for state in crash_states(monkeypatch, folder, lambda: fn.models.save_adapter(folder, *new)):
        model, loaded = fn.models.load_adapter(state, base, params)
        y = model.apply(loaded, x)
        seen.add(tuple(np.allclose(y, each.apply(own, x)) for each, own in (old, new)))
    assert seen == {(True, False), (False, True)}
