"""`save_pretrained`: the configuration fits the model, and the folder holds one model's files."""

import importlib.util
import json
import os
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import funcnn as fn
from funcnn.models import Config, from_config, from_pretrained, save_pretrained
from funcnn.models.gpt2 import GPT2LMHeadModel
from tests.checkpoint.helpers import crash_states
from tests.data import normal

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

GPT2 = {"model_type": "gpt2", "vocab_size": 8, "n_embd": 4, "n_head": 2, "n_layer": 2, "n_positions": 4}
LLAMA = {"model_type": "llama", "vocab_size": 8, "hidden_size": 4, "intermediate_size": 4}
LLAMA |= {"num_attention_heads": 1, "num_hidden_layers": 1}
FILES = {"tokenizer.json": b"gpt2's", "merges.txt": b"a b", "chat_template.jinja": b"{{ original }}"}


def build(values=GPT2, files=FILES):
    return from_config(Config(values, files))


def export(folder, model, seed=0, **options):
    shapes = jax.eval_shape(lambda: (model.init(jax.random.key(0)), model.init_state()))
    trees = jax.tree.map(lambda leaf: normal(*leaf.shape, seed=seed).astype(leaf.dtype), shapes)
    save_pretrained(folder, model, *trees, **options)
    return trees[0]


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def swap(where, change):
    return lambda model: fn.replace(model, change, where)


def with_blocks(model, blocks):
    return model.with_(transformer=model.transformer.with_(h=blocks))


CHANGES = {
    "activation": (swap("*.act", lambda _: fn.ReLU()), "h.0.mlp.act is ReLU, not GELU"),
    "setting": (swap("*.ln_f", lambda norm: norm.with_(eps=0.1)), "ln_f.eps is 0.1, not 1e-05"),
    "heads": (
        swap("*.1.attn", lambda attention: attention.with_(head_dim=1)),
        "h.1.attn.head_dim is 1, not 2",
    ),
    "fewer blocks": (lambda m: with_blocks(m, [m.transformer.h[0]]), "h.1 is absent, not Block"),
    "shared blocks": (lambda m: with_blocks(m, [m.transformer.h[0]] * 2), "h.1.ln_1.weight is tied to"),
    "another size": (swap("*.wpe", lambda _: fn.Embedding(9, 4)), r"wpe.* is 9, not 4"),
    "no bias": (swap("*.c_fc", lambda layer: layer.with_(bias=None)), "c_fc.bias is absent"),
    "more layers": (swap("*.drop", lambda drop: fn.Sequential(drop, fn.Tanh())), "drop is Sequential"),
}


@pytest.mark.parametrize(("change", "message"), CHANGES.values(), ids=CHANGES)
def test_a_model_that_its_configuration_would_not_build_is_refused(change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        export(tmp_path, change(build()))
    assert not os.listdir(tmp_path)


def test_a_change_that_is_described_as_the_error_says_is_exported(tmp_path):
    model = CHANGES["activation"][0](build())
    export(tmp_path, from_config(model.config.with_(activation_function="relu")))
    assert from_pretrained(tmp_path)[0].transformer.h[1].mlp.act == fn.ReLU()


REWRITES = {
    "Remat": swap("*.h.*", fn.Remat),
    "Remat of all": fn.Remat,
    "Scan": lambda model: with_blocks(model, fn.Scan(fn.Remat(model.transformer.h[0]), 2)),
    "modes": lambda model: fn.autocast(fn.eval_mode(fn.freeze(model, "*.wte"), "*"), "bfloat16"),
    "no dropout": swap("*drop*", lambda _: fn.Identity()),
    "FP8": lambda model: fn.fp8.convert_to_float8_training(model, "*.mlp", recipe="delayed"),
    "parallel": lambda m: fn.sharding.parallelize(m, fn.sharding.mesh(model=2), {"*.c_proj": "row"}),
    "LoRA": lambda model: fn.lora(model, "*.c_fc", rank=1),
}


@pytest.mark.parametrize("rewrite", REWRITES.values(), ids=REWRITES)
def test_rewrites_that_keep_the_maths_export_as_the_plain_model(rewrite, tmp_path):
    export(tmp_path, rewrite(build()))
    assert from_pretrained(tmp_path)[0].transformer.h == build().transformer.h


class Doubled(GPT2LMHeadModel):
    def __init__(self, config):
        super().__init__(config)
        scale = config.n_head
        self.double = lambda x: scale * x

    def forward(self, ids):
        return self.double(super().forward(ids))


def test_the_configuration_names_the_class_that_was_exported(tmp_path):
    export(tmp_path, build().transformer)
    assert type(from_pretrained(tmp_path)[0]).__name__ == "GPT2Model"
    export(tmp_path, own := Doubled(build().config))
    refusal = (ValueError, "unknown architecture 'Doubled'")
    if not importlib.util.find_spec("transformers"):
        refusal = (ImportError, "class of your own, pass that as `architecture=`")
    with pytest.raises(refusal[0], match=refusal[1]):
        from_pretrained(tmp_path)
    assert isinstance(from_pretrained(tmp_path, architecture=Doubled)[0], Doubled)
    with pytest.raises(ValueError, match="double is"):
        export(tmp_path, own.with_(double=lambda x: x))


def forget(folder):
    """Makes the weights another tool's."""
    save_file(load_file(folder / "model.safetensors"), folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("size", ["1GB", 500])
def test_edits_outlive_later_exports_and_untouched_files_follow_the_model(size, tmp_path):
    export(tmp_path, build(), max_shard_size=size)
    config = json.loads((tmp_path / "config.json").read_text()) | {"license": "mit"}
    edits = {"chat_template.jinja": b"edited", "added_tokens.json": b"{}", "README.md": b"mine"}
    edits |= {"generation_config.json": b'{"top_k": 3}', "config.json": json.dumps(config).encode()}
    for name, content in edits.items():
        (tmp_path / name).write_bytes(content)
    for _ in range(2):
        export(tmp_path, build(files=FILES | {"tokenizer_config.json": b"{}"}), max_shard_size=size)
        assert contents(tmp_path).items() >= (FILES | edits).items()
    export(tmp_path, build(), max_shard_size=size)
    assert not (tmp_path / "tokenizer_config.json").exists()


@pytest.mark.parametrize("in_place", [True, False])
def test_an_edit_in_another_tools_folder_stays(in_place, tmp_path):
    export(tmp_path / "in", build())
    forget(tmp_path / "in")
    model = from_pretrained(tmp_path / "in")[0]
    folder = tmp_path / "in" if in_place else shutil.copytree(tmp_path / "in", tmp_path / "copy")
    (folder / "chat_template.jinja").write_text("edited")
    with pytest.warns(UserWarning, match="keeps its own 'chat_template.jinja'"):
        export(folder, model)
    assert (folder / "chat_template.jinja").read_text() == "edited"


def test_an_overridden_token_reaches_the_generation_file_of_the_source(tmp_path):
    export(tmp_path, build(GPT2 | {"eos_token_id": 1}))
    forget(tmp_path)
    export(tmp_path, from_pretrained(tmp_path, config={"eos_token_id": 2})[0])
    assert json.loads((tmp_path / "generation_config.json").read_text())["eos_token_id"] == 2


def test_an_edited_configuration_that_builds_another_model_is_set_aside(tmp_path):
    export(tmp_path, build())
    edited = json.loads((tmp_path / "config.json").read_text()) | {"activation_function": "relu"}
    (tmp_path / "config.json").write_text(json.dumps(edited))
    with pytest.warns(UserWarning, match="config.json.* replaced-1"):
        export(tmp_path, build())
    assert from_pretrained(tmp_path)[0].transformer.h == build().transformer.h
    assert json.loads((tmp_path / "replaced-1" / "config.json").read_text()) == edited


@pytest.mark.parametrize("content", [b'{"lr": 0.1}', b"lr: 0.1"])
def test_a_configuration_that_is_no_models_is_set_aside(content, tmp_path):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.warns(UserWarning, match="config.json.* replaced-1"):
        export(tmp_path, build())
    assert contents(tmp_path / "replaced-1") == {"config.json": content}
    assert from_pretrained(tmp_path)[0].transformer.h == build().transformer.h


@pytest.mark.parametrize("foreign", [False, True])
@pytest.mark.parametrize(
    ("values", "files"), [(LLAMA, {"tokenizer.model": b"new"}), (GPT2, {"tokenizer.json": b"new"})]
)
def test_another_models_files_go_and_nothing_of_the_users_is_lost(values, files, foreign, tmp_path):
    export(tmp_path / "clean", build(values, files))
    export(tmp_path / "used", build())
    if foreign:
        forget(tmp_path / "used")
    for name in ("chat_template.jinja", "pytorch_model.bin"):
        (tmp_path / "used" / name).write_text("edited")
    with pytest.warns(UserWarning, match="chat_template.jinja.* replaced-1"):
        export(tmp_path / "used", build(values, files))
    aside = contents((tmp_path / "used" / "replaced-1").rename(tmp_path / "aside"))
    assert contents(tmp_path / "used") == contents(tmp_path / "clean")
    aside.pop("generation_config.json", None)  # It moves only if the two models generate differently.
    assert aside == (FILES if foreign else {}) | {"chat_template.jinja": b"edited"}


def test_an_adapter_in_the_folder_is_moved_so_that_nothing_applies_it_twice(tmp_path):
    adapted = fn.lora(build(), "*.c_fc", rank=1)
    params = export(tmp_path / "clean", adapted)
    fn.models.save_adapter(tmp_path / "both", adapted, params)
    adapter = contents(tmp_path / "both")
    with pytest.warns(UserWarning, match="adapter_config.json.* replaced-1"):
        export(tmp_path / "both", adapted)
    assert contents((tmp_path / "both" / "replaced-1").rename(tmp_path / "aside")) == adapter
    assert contents(tmp_path / "both") == contents(tmp_path / "clean")


def test_the_steps_of_a_sentence_transformer_travel_with_it(tmp_path):
    steps = [{"path": path} for path in ("", "1_Pooling", "2_Dense", "3_Normalize")]
    files = {"modules.json": json.dumps(steps).encode(), "sentence_bert_config.json": b"{}"}
    files |= {"1_Pooling/config.json": b"{}", "2_Dense/model.safetensors": b"\0"}
    export(tmp_path / "in", build(files=files))
    export(tmp_path / "out", from_pretrained(tmp_path / "in")[0])
    assert contents(tmp_path / "out").items() >= files.items()
    export(tmp_path / "out", build(LLAMA, {}))
    assert sorted(os.listdir(tmp_path / "out")) == [
        "config.json",
        "generation_config.json",
        "model.safetensors",
    ]


def test_after_a_crash_neither_library_loads_a_mixture(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    folder, models = (
        tmp_path / "model",
        {name: build(GPT2 | {"activation_function": name}) for name in ("gelu", "relu")},
    )
    weights = {
        "gelu": export(folder, models["gelu"])["transformer"]["wpe"]["weight"],
        "relu": normal(4, 4, seed=1),
    }
    seen = set()
    for state in crash_states(monkeypatch, folder, lambda: export(folder, models["relu"], seed=1)):
        try:
            theirs = transformers.GPT2LMHeadModel.from_pretrained(state)
        except OSError as error:
            assert "no file named model.safetensors" in str(error)
        else:
            np.testing.assert_array_equal(
                theirs.transformer.wpe.weight.detach(), weights[theirs.config.activation_function]
            )
        model, params, _ = from_pretrained(state)
        seen.add(name := model.config.activation_function)
        np.testing.assert_array_equal(params["transformer"]["wpe"]["weight"], weights[name])
    assert seen == set(models)
