"""Trains a GAN with spectral norm and a gradient penalty on scikit-learn's 8x8 digits, and draws its samples."""

import argparse

import jax
import numpy as np
from matplotlib.image import imsave
from sklearn.datasets import load_digits

import funcnn as fn
import funcnn.functional as F

BATCH, NOISE, WIDTH, PENALTY = 64, 8, 128, 0.1


def d_loss(model, batch):
    real, noise = batch
    slopes = jax.grad(lambda x: model.D(x).sum())(real)
    errors = F.softplus(-model.D(real)) + F.softplus(model.D(model.G(noise)))
    return errors.mean() + PENALTY * (slopes**2).sum(1).mean()


def g_loss(model, noise):
    return F.softplus(-model.D(model.G(noise))).mean()


def main(steps, out):
    images, rng = (load_digits().data / 8 - 1).astype(np.float32), np.random.default_rng(0)
    first, second = ([fn.Linear(size, WIDTH), fn.BatchNorm1d(WIDTH), fn.ReLU()] for size in (NOISE, WIDTH))
    G = fn.Sequential(*first, *second, fn.Linear(WIDTH, 64), fn.Tanh())
    a, b, c = (fn.spectral_norm(fn.Linear(*sizes)) for sizes in [(64, WIDTH), (WIDTH, WIDTH), (WIDTH, 1)])
    model = fn.ModuleDict({"G": G, "D": fn.Sequential(a, fn.LeakyReLU(0.2), b, fn.LeakyReLU(0.2), c)})
    d_rate, g_rate = (fn.optim.linear_lr(rate, 1.0, 0.0, steps) for rate in (1e-3, 5e-4))
    opts = {"D.*": fn.optim.adam(d_rate, (0.0, 0.99)), "G.*": fn.optim.adam(g_rate, (0.0, 0.99))}
    run = fn.TrainState.create(model.init(jax.random.key(0)), opts, state=model.init_state())
    d_step = fn.train_step(model, d_loss, opts, only="D.*")
    g_step = fn.train_step(model, g_loss, opts, only="G.*")
    for step in range(1, steps + 1):
        run, d = d_step(run, (rng.choice(images, BATCH), rng.standard_normal((BATCH, NOISE), np.float32)))
        run, g = g_step(run, rng.standard_normal((BATCH, NOISE), np.float32))
        if step % 1000 == 0:
            print(f"step {step}: D's loss {d['loss']:.3f}, G's loss {g['loss']:.3f}")
    samples = G.apply(run.params["G"], rng.standard_normal((200, NOISE), np.float32), state=run.state["G"])
    grid = np.pad(np.asarray(samples).reshape(10, 20, 8, 8), [[0], [0], [1], [1]], constant_values=-1)
    imsave(out, np.hstack(np.hstack(grid)).repeat(5, 0).repeat(5, 1), cmap="gray_r", vmin=-1, vmax=1)
    return samples


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12000, help="how many batches to train on")
    parser.add_argument("--out", default="gan.png", help="the picture to write")
    main(**vars(parser.parse_args()))
