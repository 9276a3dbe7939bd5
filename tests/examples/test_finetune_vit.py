import runpy
import sys
from pathlib import Path

import pytest

import funcnn as fn
from tests.models.imported.samples import make
from tests.models.tiny import reopen, torch, transformers

Image = pytest.importorskip("PIL.Image")
SCRIPT = Path(__file__).parents[2] / "examples" / "finetune_vit.py"
COLOURS = {"blue": (20, 20, 220), "red": (220, 20, 20)}


@pytest.fixture
def run(tmp_path, monkeypatch):
    make("ViTForImageClassification", tmp_path / "base", noise=0.02, num_hidden_layers=2)
    for name, colour in COLOURS.items():
        (tmp_path / "images" / name).mkdir(parents=True)
        (tmp_path / "images" / name / "notes.txt").write_text("no image")
        for index, suffix in enumerate(["png", "JPG", "bmp"] * 2):
            Image.new("RGB", (9 + index, 20), colour).save(tmp_path / "images" / name / f"{index}.{suffix}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fn, "configure_cpu", lambda devices: None)  # The tests have their own devices.

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["", "base", "--images", "images", "--size", "12", *arguments])
        runpy.run_path(str(SCRIPT), run_name="__main__")

    return run


def test_the_example_learns_and_transformers_opens_its_export(run, capsys):
    run("--steps", "12", "--lr", "0.02", "--batch", "8", "--blocks", "1", "--out", "out")
    assert "held-out images: 100.0%" in capsys.readouterr().out
    base, tuned = (reopen(folder, "ViTForImageClassification") for folder in ("base", "out"))
    moved = [
        not torch.equal(a.mlp.fc1.weight, b.mlp.fc1.weight)
        for a, b in zip(base.vit.layers, tuned.vit.layers, strict=True)
    ]
    assert moved == [False, True]
    processor = transformers.ViTImageProcessorPil.from_pretrained("out")
    inputs = processor(
        [Image.new("RGB", (30, 30), colour) for colour in COLOURS.values()], return_tensors="pt"
    )
    assert [tuned.config.id2label[label] for label in tuned(**inputs).logits.argmax(-1).tolist()] == [
        *COLOURS
    ]


def test_the_example_overwrites_no_folder_and_names_a_damaged_image(run, capsys):
    with pytest.raises(SystemExit):
        run("--out", "base")
    assert "base is not empty" in capsys.readouterr().err
    Path("images/red/0.png").write_bytes(b"damaged")
    with pytest.raises(SystemExit, match=r"cannot read .*0\.png"):
        run()
