"""Everything that saves or loads takes a URL, and a bucket's errors are prompt, clear and free of secrets."""

import re
import socket
import sys
import threading
import traceback
from pathlib import Path
from urllib.parse import unquote

import jax
import numpy as np
import pytest

import funcnn as fn
from funcnn.checkpoint import CheckpointError, Manager, bucket, bucket_client, load, read, resolve, save
from funcnn.checkpoint.export import Tensor, write_weights
from funcnn.models.config import Config
from tests.checkpoint.helpers import Net, abstract, assert_identical, flip, net_tensors, net_trees, split
from tests.data import normal

pytest.importorskip("moto")
from tests.checkpoint.server import SECRETS, refusal

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

GPT2 = {"model_type": "gpt2", "vocab_size": 8, "n_embd": 4, "n_head": 1, "n_layer": 1, "n_positions": 4}


def save_steps(url, *steps, **options):
    with Manager(url, **options) as manager:
        for step in steps:
            manager.save(step, {"x": np.full(3, step)}, extra=step)
    return manager


def restored(url, step=None):
    return int(Manager(url).restore({"x": np.zeros(3)}, step)["x"][0])


def download(server, prefix, folder):
    for key, data in server.objects().items():
        if key.startswith(f"{prefix}/"):
            (path := folder / key.removeprefix(f"{prefix}/")).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
    return folder


def upload(server, folder, prefix):
    files = filter(Path.is_file, folder.rglob("*"))
    server.put({f"{prefix}/{path.relative_to(folder).as_posix()}": path.read_bytes() for path in files})


def downloaded_bytes(server):
    ranges = [re.findall(r"\d+", request.environ.get("HTTP_RANGE", "1-0")) for request in server.log]
    return sum(int(last) - int(first) + 1 for first, last in ranges)


def filled(model, seed=0):
    shapes = jax.eval_shape(model.init, jax.random.key(0))
    return jax.tree.map(lambda leaf: normal(*leaf.shape, seed=seed), shapes)


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_run_keeps_its_steps_and_resumes(scheme, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    others = {"run-2/step-00000009/manifest.json": b"{}", "run/step-00000002/notes.txt": b"mine", "run/": b""}
    server.put(others)
    with Manager(f"{scheme}://runs/run/", keep=1) as manager:
        assert manager.latest_step() is None
        for step, metric in enumerate([0.1, 0.5, 0.4], 1):
            manager.save(step, net_trees(step), extra=step, metric=metric)
    manager = Manager(Path(f"{scheme}://runs/run"))
    assert (manager.steps(), manager.best_step(), manager.extra()) == ([1, 3], 1, 3)
    assert_identical(manager.restore(net_trees()), net_trees(3))
    assert others.items() <= server.objects().items() and len(server.objects()) == len(others) + 4
    assert not list(tmp_path.iterdir())


def test_a_folder_copied_to_or_from_a_bucket_opens(server, tmp_path):
    save_steps("s3://runs/up", 1)
    save("s3://runs/up", Net(), *net_trees(), max_shard_size=150)
    folder = download(server, "up", tmp_path / "down")
    assert restored(folder) == 1
    assert_identical(load(folder, Net()), net_trees())
    save_steps(folder, 2)
    save(folder, Net(), *net_trees(1))
    upload(server, folder, "again")
    assert restored("s3://runs/again") == 2
    assert_identical(load("s3://runs/again", Net()), net_trees(1))
    save("s3://runs/one.safetensors", Net(), *net_trees(1))
    assert server.objects()["one.safetensors"] == (folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize("url", ["s3://runs", "s3://runs//a b+c/%20#é*[1]=&~", "gs://runs/a b+%2F#é"])
def test_any_prefix_is_taken_literally(url, server):
    manager = save_steps(url, 1)
    save(manager.folder, Net(), *net_trees())
    assert restored(url) == 1 and not fn.checkpoint.diff(Net(), resolve(url))
    assert f"{url[9:]}/model.safetensors".lstrip("/") in server.objects()


def test_listings_go_past_a_thousand_objects(server):
    server.put({f"run/log-{number}": b"" for number in range(1001)})
    server.put({f"run/step-00000001/shards-{0:016x}-00000.safetensors": b"left by a dead writer"})
    assert save_steps("s3://runs/run", 2).steps() == [2]
    assert len(server.objects()) == 1003


def test_a_changed_byte_falls_back_to_the_step_before_or_raises(server):
    manager = save_steps("s3://runs/run", 1, 2)
    flip(*manager.folder.glob("step-00000002/shards-*"), -1)
    with pytest.warns(UserWarning, match="step 2 is damaged: s3://runs/run/step-00000002/shards"):
        assert manager.latest_step() == restored("s3://runs/run") == 1
    save("s3://runs/net.safetensors", Net(), *net_trees())
    flip(resolve("s3://runs/net.safetensors"), -1)
    with pytest.raises(CheckpointError, match=r"s3://runs/net\.safetensors: the checksum"):
        load("s3://runs/net.safetensors", Net())


def test_only_the_ranges_that_are_needed_are_downloaded_and_only_once(server):
    model, weight = fn.Linear(1024, 2560, bias=False), normal(2560, 1024)
    save("s3://runs/big", model, {"weight": weight})
    assert sum("partNumber" in request.query for request in server.log) == 2
    with Manager("s3://runs/big") as manager:
        manager.save(1, jax.device_put(weight, split("x", devices=range(2))))
    tensor = read("s3://runs/big")["weight"]
    for get, expected, mebibytes in [
        (lambda: tensor[256:512], weight[256:512], 1),
        (lambda: tensor[513:515], weight[513:515], 1),  # The rest of the block, for its checksum.
        (lambda: tensor.T[::-3, 256:512], weight.T[::-3, 256:512], 1),
        (lambda: tensor[[3, 1], 7], weight[[3, 1], 7], 10),
        (lambda: tensor[:0], weight[:0], 0),
        (lambda: load("s3://runs/big", model, sharding=split(None, "x"))[0]["weight"], weight, 10),
        (lambda: manager.restore(abstract(weight.shape, split(None, "x"))), weight, 10),
    ]:
        server.log.clear()
        assert np.array_equal(get(), expected)
        assert downloaded_bytes(server) / 2**20 == pytest.approx(mebibytes, abs=0.1)


def test_the_leaves_of_a_model_are_downloaded_side_by_side(server):
    model = fn.Sequential(*[fn.Linear(2, 2, bias=False) for _ in range(4)])
    save("s3://runs/net", model, params := filled(model))
    tensors, all_asked = read("s3://runs/net"), threading.Barrier(4)

    def wait_for_the_others(request):
        all_asked.wait(20)

    server.before = wait_for_the_others
    jax.tree.map(np.testing.assert_array_equal, fn.checkpoint.load_state_dict(model, tensors)[0], params)


def test_padded_fused_stacked_and_scaled_leaves_load_as_from_a_disk(server, tmp_path):
    mesh = fn.sharding.mesh(data=-1, model=2)
    layers = {"embed": fn.Embedding(5, 4), "qkv": fn.Scan(fn.Linear(4, 12), 2), "out": fn.Linear(4, 4)}
    save(tmp_path, plain := fn.Sequential(layers), filled(plain))
    upload(server, tmp_path, "net")
    model = fn.sharding.parallelize(plain, mesh, {"embed": "vocab", "qkv.*": ("column", 3), "out": "row"})
    model = fn.fp8.convert_to_float8_training(
        model, module_filter_fn=lambda _, name: name == "out", weight_dtype="float16"
    )
    assert_identical(load("s3://runs/net", model), load(tmp_path, model))
    with pytest.raises(ValueError, match=r"embed\.weight"):
        load("s3://runs/net", plain, sharding=split("x"))


def test_a_reader_never_mixes_two_versions_of_an_object(server):
    save("s3://runs/net", Net(), *net_trees())
    tensors = read("s3://runs/net")
    save("s3://runs/net", Net(), *net_trees(1))
    with pytest.raises(CheckpointError, match="has changed since it was opened"):
        np.asarray(tensors["norm.bias"])


def test_an_object_keeps_to_the_limits_on_parts_and_copies(server, monkeypatch):
    for name, value in {"_PART_BYTES": 1000, "_MAX_PARTS": 2, "_MAX_COPY_BYTES": 2000}.items():
        monkeypatch.setattr(bucket, name, value)
    monkeypatch.setattr("moto.s3.models.S3_UPLOAD_PART_MIN_SIZE", 1)
    model = fn.models.from_config(GPT2)
    fn.models.save_pretrained("s3://runs/model", model, params := filled(model))
    parts = [request.query for request in server.log if "partNumber" in request.query]
    assert sorted(part[:12] for part in parts) == 2 * ["partNumber=1"] + 2 * ["partNumber=2"]
    assert not any("safetensors" in one.environ.get("HTTP_X_AMZ_COPY_SOURCE", "") for one in server.log)
    jax.tree.map(np.testing.assert_array_equal, fn.models.from_pretrained("s3://runs/model")[1], params)


def test_an_export_may_take_tensors_from_a_bucket_while_it_uploads(server, monkeypatch):
    save("s3://runs/net", Net(), *net_trees())
    monkeypatch.setattr(bucket, "_PART_BYTES", 500)
    monkeypatch.setattr("moto.s3.models.S3_UPLOAD_PART_MIN_SIZE", 1)
    tensors = {key: Tensor(one.shape, one.dtype, one.__array__) for key, one in read("s3://runs/net").items()}
    write_weights(resolve("s3://runs") / "copy.safetensors", tensors)
    assert_identical(load("s3://runs/copy.safetensors", Net()), net_trees())


@pytest.mark.parametrize("zipped", [True, False])
def test_a_file_from_torch_save_is_read_in_its_bucket(zipped, server, tmp_path):
    torch = pytest.importorskip("torch")
    tensors = {key: torch.from_numpy(value) for key, value in net_tensors().items()}
    torch.save({"model": tensors}, tmp_path / "net.pt", _use_new_zipfile_serialization=zipped)
    upload(server, tmp_path, "old")
    assert_identical(load("s3://runs/old", Net()), net_trees())


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_model_its_tokenizer_and_its_adapter_go_through_a_bucket(scheme, server, tmp_path):
    base, url = fn.models.from_config(GPT2), f"{scheme}://runs"
    fn.models.save_pretrained(tmp_path, base, filled(base))
    upload(server, tmp_path, "base")
    files = {"tokenizer.json": b"{}", "additional_chat_templates/tools.jinja": b"tools"}
    server.put({f"base/{name}": data for name, data in files.items()})
    base, params, _ = fn.models.from_pretrained(f"{url}/base")
    assert files.items() <= base.config.files.items()

    model = fn.lora(base, "*.c_fc", rank=1)
    params = model.init(jax.random.key(0), reuse=params)
    fn.models.save_adapter(f"{url}/adapter", model, params)
    assert_identical(fn.models.from_pretrained(f"{url}/adapter")[1], params)

    # Another model's edited files move aside, and the rest go.
    server.put({"base/tokenizer.json": b"edited"})
    other = fn.models.from_config(GPT2 | {"vocab_size": 9})
    with pytest.warns(UserWarning, match="will move to replaced-1/"):
        fn.models.save_pretrained(f"{url}/base", other, filled(other))
    assert server.objects()["base/replaced-1/tokenizer.json"] == b"edited"
    assert "tokenizer.json" not in fn.models.from_pretrained(f"{url}/base")[0].config.files


def test_an_imported_model_loads_from_a_bucket_and_its_export_opens_in_transformers(server, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
    original = transformers.ViTModel(transformers.ViTConfig(image_size=4, patch_size=2, **sizes))
    original.save_pretrained(tmp_path / "vit")
    upload(server, tmp_path / "vit", "vit")
    fn.models.save_pretrained(
        "s3://runs/out", *fn.models.from_pretrained("s3://runs/vit"), max_shard_size=600
    )
    exported = transformers.AutoModel.from_pretrained(download(server, "out", tmp_path / "out"))
    for key, tensor in original.state_dict().items():
        assert exported.state_dict()[key].equal(tensor)


def entry_points():
    model = fn.lora(fn.models.from_config(GPT2), "*.c_fc", rank=1)
    params = filled(model)
    return [
        *(read, Manager, fn.models.from_pretrained),
        lambda url: save(url, model, params),
        lambda url: fn.models.save_pretrained(url, model, params),
        lambda url: fn.models.save_adapter(url, model, params),
        lambda url: fn.models.load_adapter(url, model, params),
    ]


def failure_of(call, url, kind=OSError):
    """All that a user would see of the error."""
    with pytest.raises(kind) as caught:
        call(url)
    assert not isinstance(caught.value, FileNotFoundError | CheckpointError)
    assert "dummy" not in "".join(traceback.format_exception(caught.value, limit=0))
    assert "dummy" not in repr(caught.value.__context__)
    return str(caught.value)


@pytest.fixture
def without_retries(monkeypatch):
    monkeypatch.setitem(bucket_client.RETRIES, "max_retries", 0)
    monkeypatch.setenv("AWS_FUNCNN_TEST", "a client of its own")


@pytest.mark.parametrize("url", ["s3://typo/run", "gs://typo/run"])
def test_a_missing_bucket_is_no_empty_folder(url, server):
    for call in entry_points():
        assert re.match(f"{url}.*NoSuchBucket", failure_of(call, url))


def test_a_missing_path_says_so(server):
    with pytest.raises(FileNotFoundError, match="s3://runs/typo does not exist"):
        read("s3://runs/typo")


def test_refused_credentials_are_not_repeated(server):
    echo = f"<Message>Bad key {SECRETS['AWS_ACCESS_KEY_ID']}</Message><Token-0>dummy of a role</Token-0>"
    server.before = lambda request: refusal(403, "InvalidToken", echo)
    for call in entry_points():
        assert re.match("s3://runs/run.*403 Forbidden", failure_of(call, "s3://runs/run"))
    assert "InvalidToken: Bad key <AWS_ACCESS_KEY_ID>" in failure_of(Manager, "s3://runs/run")


def test_missing_credentials_and_a_plain_endpoint_get_advice(server, monkeypatch):
    for name in SECRETS:
        monkeypatch.delenv(name)
    assert "holds no credentials" in failure_of(Manager, "s3://runs/run")
    assert server.log[0].key == "/latest/api/token"
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    monkeypatch.delenv("AWS_ALLOW_HTTP")
    assert "AWS_ALLOW_HTTP=true" in failure_of(Manager, "s3://runs/run")


@pytest.mark.parametrize(
    "url",
    [
        "s3://id:dummy@runs/run",
        "s3://id:a/dummy@runs",
        "gs://runs/run?token=dummy",
        "s3://",
        "s3://runs/../a",
    ],
)
def test_a_url_that_may_hold_a_secret_is_refused_and_not_repeated(url, server):
    for call in entry_points():
        failure_of(call, url, ValueError)
    assert not server.log


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("AWS_SESSION_TOKEN", "dummy\n", "holds a line break"),
        ("AWS_REGION", "us-east-1\r", "holds a line break"),
        ("AWS_ENDPOINT_URL", "{host}", "must be an address"),
        ("AWS_ENDPOINT_URL", "http://me:a/dummy@{host}", "must be an address"),
    ],
)
def test_a_malformed_setting_is_named(name, value, cause, server, monkeypatch):
    monkeypatch.setenv(name, value.format(host=server.address.removeprefix("http://")))
    assert f"s3://runs: {name} {cause}" in failure_of(Manager, "s3://runs/run", ValueError)


def test_a_key_in_place_of_its_path_is_not_repeated(server, monkeypatch):
    monkeypatch.setenv(
        "GOOGLE_SERVICE_ACCOUNT", f'{{"private_key": "dummy", "uri": "{server.address}/token"}}'
    )
    assert "from <GOOGLE_SERVICE_ACCOUNT>" in failure_of(Manager, "gs://runs/run")


def test_rights_to_one_prefix_are_enough(server):
    def guard(request):
        if not f"{request.key}{unquote(request.query)}".count("run/") and not request.is_deletion:
            return refusal(403, "AccessDenied")

    server.before = guard
    save_steps("s3://runs/run", 1)
    save("s3://runs/run", Net(), *net_trees())
    server.before = lambda request: refusal(403, "AccessDenied") if request.is_change else guard(request)
    assert restored("s3://runs/run") == 1
    assert_identical(load("s3://runs/run", Net()), net_trees())


def test_saving_a_file_does_not_list_the_folders_beside_it(server):
    server.put({"data/a//b": b"obstore cannot list this"})
    save("s3://runs/net.safetensors", Net(), *net_trees())
    assert_identical(load("s3://runs/net.safetensors", Net()), net_trees())


def test_another_librarys_path_means_its_url_and_not_its_cache(server, tmp_path):
    methods = {"__str__": lambda _: "S3://runs/run/", "__fspath__": lambda _: str(tmp_path)}
    save_steps(type("CloudPath", (), methods)(), 1)
    assert restored("s3://runs/run") == 1


def test_the_shards_of_a_killed_export_do_not_pass_for_the_folders_model(server):
    def export(url, tokenizer):
        model = fn.models.from_config(Config(GPT2, {"tokenizer.json": tokenizer}))
        fn.models.save_pretrained(url, model, filled(model), max_shard_size=600)

    export("s3://runs/model", b"old")
    export("s3://runs/dead", b"new")
    name, shard = next(item for item in server.objects().items() if item[0].startswith("dead/model-00001"))
    # Whichever comes first in a listing.
    server.put({f"model/{name[5:-28]}{digit * 16}.safetensors": shard for digit in "0123456789abcdef"})
    export("s3://runs/model", b"new")
    assert server.objects()["model/tokenizer.json"] == b"new"


def test_a_missing_extra_gives_the_install_command(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    message = failure_of(Manager, "s3://unseen/run", ImportError)
    assert re.match("s3://unseen needs obstore, from funcnn's `buckets` extra.*pip install obstore", message)


@pytest.mark.parametrize("listens", [False, True], ids=["refuses", "hangs"])
def test_a_server_that_goes_away_is_waited_for_once(listens, server, without_retries, monkeypatch, caplog):
    manager = save_steps("s3://runs/run", 1, keep=1)
    with socket.socket() as dead, monkeypatch.context() as patch:
        dead.bind(("127.0.0.1", 0))
        if listens:
            dead.listen()

        def leave(request):
            if request.key.endswith(".safetensors"):
                patch.setenv("AWS_ENDPOINT_URL", f"http://me:dummy@127.0.0.1:{dead.getsockname()[1]}")
                patch.setenv("AWS_TIMEOUT", "100ms")

        server.before = leave
        manager.save(2, {})
        message = failure_of(Manager.wait, manager)
        assert re.match(f"s3://runs/run/.*{'TimedOut' if listens else 'refused'}", message)
        assert message in caplog.text
        if listens:
            dead.setblocking(False)
            dead.accept()[0].close()
            with pytest.raises(BlockingIOError):
                dead.accept()
    server.before = None
    assert restored("s3://runs/run") == 1
    save_steps("s3://runs/run", 3)
    assert len(server.objects()) == 4


def test_a_failed_request_is_never_taken_for_damage_or_absence(server, without_retries):
    save_steps("s3://runs/run", 1, 2)
    server.log.clear()
    assert restored("s3://runs/run") == 2
    for count in range(len(server.log)):
        answers = iter([*[None] * count, refusal(503, "SlowDown")])
        server.before = lambda request, answers=answers: next(answers, None)
        assert "503" in failure_of(restored, "s3://runs/run")


def test_a_failed_upload_is_aborted_and_leaves_nothing(server, monkeypatch):
    monkeypatch.setattr(bucket, "_PART_BYTES", 100)
    monkeypatch.setattr("moto.s3.models.S3_UPLOAD_PART_MIN_SIZE", 1)
    server.before = lambda one: (
        refusal(403, "QuotaExceeded") if "00002-of" in one.key and one.method == "PUT" else None
    )
    message = failure_of(lambda url: save(url, Net(), *net_trees(), max_shard_size=150), "s3://runs/net")
    assert "QuotaExceeded" in message and not server.objects() and not server.unfinished_uploads()
