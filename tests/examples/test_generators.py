import runpy
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("matplotlib")
IMAGES, LABELS = pytest.importorskip("sklearn.datasets").load_digits(return_X_y=True)


def nearest(name, steps, folder):
    """Runs an example. Returns the distance from each sample to the nearest real image, and that image's digit."""
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))["main"]
    samples = np.asarray(main(steps, folder / "samples.png"))
    assert (folder / "samples.png").read_bytes().startswith(b"\x89PNG")
    distances = np.linalg.norm(samples[:, None] - (IMAGES / 8 - 1), axis=-1)
    return distances.min(1), LABELS[distances.argmin(1)]


def test_the_gan_learns_to_draw_different_digits(tmp_path):
    distances, digits = nearest("gan", 300, tmp_path)
    assert np.median(distances) < 3.3 and len(set(digits)) == 10


def test_the_diffusion_model_learns_to_draw_the_digit_asked_for(tmp_path):
    _, digits = nearest("diffusion", 200, tmp_path)
    assert (digits == np.arange(200) // 20).mean() > 0.6
