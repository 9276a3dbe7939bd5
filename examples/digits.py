"""Trains a small residual network on scikit-learn's 8x8 digits, and saves weights that PyTorch opens."""

import argparse
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure
from rich.progress import Progress, TextColumn
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import funcnn as fn
import funcnn.functional as F

BATCH = 64


class Block(fn.Module):
    def __init__(self, channels):
        self.conv1 = fn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.bn1 = fn.BatchNorm2d(channels)
        self.conv2 = fn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.bn2 = fn.BatchNorm2d(channels)

    def forward(self, x):
        y = F.relu(self.bn1(self.conv1(x)))
        return F.relu(x + self.bn2(self.conv2(y)))


def stage(before, channels):
    conv = fn.Conv2d(before, channels, 3, padding=1, bias=False)
    return fn.Sequential(conv, fn.BatchNorm2d(channels), fn.ReLU(), Block(channels))


class Net(fn.Module):
    def __init__(self):
        self.features = fn.Sequential(stage(1, 32), fn.MaxPool2d(2), stage(32, 64), fn.AdaptiveAvgPool2d(1))
        self.head = fn.Sequential(fn.Flatten(), fn.Dropout(0.1), fn.Linear(64, 10))

    def forward(self, x):
        return self.head(self.features(x))


def loss(model, batch):
    images, labels = batch
    logits = model(images)
    accuracy = (logits.argmax(-1) == labels).mean()
    return F.cross_entropy(logits, labels, label_smoothing=0.05), {"accuracy": accuracy}


def load_data():
    """Training and held-out (images, labels), with images of shape (N, 1, 8, 8) in [0, 1]."""
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    x, held_x, y, held_y = train_test_split(images, digits.target, test_size=0.2, random_state=0)
    return (x, y), (held_x, held_y)


def draw_losses(losses, path):
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    figure.add_subplot(xlabel="step", ylabel="training loss", yscale="log", title="Digits").plot(losses)
    figure.savefig(path, dpi=150)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15, help="passes over the training images")
    parser.add_argument("--out", type=Path, default=Path("runs/digits"), help="folder for the results")
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs must be 1 or more")
    options.out.mkdir(parents=True, exist_ok=True)
    fn.configure_cpu()

    (images, labels), held_out = load_data()
    shuffle, per_epoch = np.random.default_rng(0), len(images) // BATCH
    epochs = [shuffle.permutation(len(images))[: per_epoch * BATCH] for _ in range(options.epochs)]
    batches = np.reshape(epochs, (-1, BATCH))

    model = Net()
    opt = fn.optim.adamw(fn.optim.one_cycle_lr(5e-3, total_steps=len(batches)), weight_decay=0.05)
    init_key, run_key = jax.random.split(jax.random.key(0))
    run = fn.TrainState.create(model.init(init_key), opt, state=model.init_state(), rng=run_key)
    step = fn.train_step(model, loss, opt)

    losses = []
    with Progress(*Progress.get_default_columns(), TextColumn("{task.fields[status]}")) as progress:
        task = progress.add_task("Training", total=len(batches), status="compiling")
        for rows in batches:
            run, metrics = step(run, (images[rows], labels[rows]))
            losses.append(float(metrics["loss"]))
            progress.update(task, advance=1, status=f"loss {losses[-1]:.3f}")

    accuracy = fn.evaluate(model, loss, run, [held_out])["accuracy"]
    fn.checkpoint.save(options.out / "model.safetensors", model, run.params, run.state)
    draw_losses(losses, options.out / "loss.png")
    print(f"Accuracy on {len(held_out[1])} held-out images: {accuracy:.1%}")
    print(f"Wrote {options.out / 'model.safetensors'} and {options.out / 'loss.png'}")


if __name__ == "__main__":
    main()
