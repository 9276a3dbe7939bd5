"""Trains a small diffusion model on scikit-learn's 8x8 digits, and draws each digit with its averaged weights."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.image import imsave
from sklearn.datasets import load_digits

import funcnn as fn
import funcnn.functional as F

BATCH, WIDTH, LEVELS = 128, 192, 50


class Denoiser(fn.Module):
    """Predicts how `x = cos(angle) * image + sin(angle) * noise` changes with the angle."""

    def __init__(self):
        self.stem, self.head = fn.Linear(64 + 16, WIDTH), fn.Linear(WIDTH, 64)
        self.label = fn.Embedding(10, WIDTH)
        self.blocks = fn.ModuleList(
            fn.Sequential(fn.LayerNorm(WIDTH), fn.Linear(WIDTH, WIDTH), fn.SiLU(), fn.Linear(WIDTH, WIDTH))
            for _ in range(3)
        )

    def forward(self, x, angle, labels):
        hidden = self.stem(jnp.hstack([x, jnp.cos(2 * angle * jnp.arange(16))])) + self.label(labels)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.head(hidden)


def loss(model, batch):
    noise = jax.random.normal(model.next_rng(), (BATCH, 64))
    angle = jax.random.uniform(model.next_rng(), (BATCH, 1)) * np.pi / 2
    x = jnp.cos(angle) * batch["images"] + jnp.sin(angle) * noise
    velocity = jnp.cos(angle) * noise - jnp.sin(angle) * batch["images"]
    return F.mse_loss(model(x, angle, batch["labels"]), velocity)


def main(steps, out):
    images, labels = load_digits(return_X_y=True)
    images, model, opt = (images / 8 - 1).astype(np.float32), Denoiser(), fn.optim.adamw(2e-3)
    run = fn.TrainState.create(model.init(jax.random.key(0)), opt, rng=jax.random.key(1), ema=0.995)
    train = fn.train_step(model, loss, opt)
    for step, rows in enumerate(np.random.default_rng(0).integers(len(images), size=(steps, BATCH)), 1):
        run, metrics = train(run, {"images": images[rows], "labels": labels[rows]})
        if step % 500 == 0:
            print(f"step {step}: loss {metrics['loss']:.3f}")
    samples, turn = jax.random.normal(jax.random.key(2), (200, 64)), np.pi / 2 / LEVELS
    for level in range(LEVELS, 0, -1):  # DDIM, which here turns from noise to image by equal angles.
        velocity = model.apply(run.ema, samples, jnp.full((200, 1), level * turn), jnp.arange(200) // 20)
        samples = np.cos(turn) * samples - np.sin(turn) * velocity
    grid = np.pad(np.asarray(samples).reshape(10, 20, 8, 8), [[0], [0], [1], [1]], constant_values=-1)
    imsave(out, np.hstack(np.hstack(grid)).repeat(5, 0).repeat(5, 1), cmap="gray_r", vmin=-1, vmax=1)
    return samples


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4000, help="how many batches to train on")
    parser.add_argument("--out", default="diffusion.png", help="the picture to write")
    main(**vars(parser.parse_args()))
