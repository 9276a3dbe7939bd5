"""Splash attention without a TPU."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

import jax

from funcnn.ops.attention import attention


def pretended_tpu():
    """Lets splash attention be traced, which is enough to lower it."""
    return mock.patch("funcnn.kernels.tpu.attention.available", lambda: True)


@contextmanager
def interpreted_splash():
    """Runs the TPU's form of attention on the CPU, in Pallas's interpreter."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    forms = [replace(form, platform="cpu") for form in attention.forms if form.platform == "tpu"]
    interpreted = partial(splash.make_splash_mha_single_device, interpret=True)
    with (
        pretended_tpu(),
        mock.patch.object(attention, "forms", forms),
        mock.patch.object(splash, "make_splash_mha_single_device", interpreted),
        _interpreting(True),
    ):
        yield


# Keeps JAX from mixing up the traces of the real kernel and of the interpreted one.
_interpreting = jax.make_user_context(False)
