"""Sizing a run for GPUs that are not here. XLA's GPU compiler needs a description of a card, and no card."""

import importlib.metadata
import operator
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from funcnn.sharding.traffic import Traffic, collectives

_CARDS_IN_A_HOST = 8


class _Card(NamedTuple):
    capability: str
    cores: int
    lanes: int
    gigahertz: float
    shared_kib: int
    cache_mib: int
    mebibytes: int
    gigabytes_a_second: int


_HOPPER = "major: 9 feature_extension: ACCELERATED_FEATURES"
# The SXM boards.
_CARDS = {
    "a100": _Card("major: 8", 108, 64, 1.41, 164, 40, 81050, 2039),
    "h100": _Card(_HOPPER, 132, 128, 1.98, 228, 50, 81008, 3352),
}


def _target(name: str, card: _Card) -> str:
    """XLA's `GpuTargetConfigProto`, as text. Without a runtime's version, XLA widens FP8 products."""
    return f"""
        platform_name: "CUDA" device_description_str: "{_kind(name)}"
        dnn_version_info {{ major: 9 minor: 10 }} runtime_version {{ major: 12 minor: 9 }}
        gpu_device_info {{
            cuda_compute_capability {{ {card.capability} }}
            core_count: {card.cores} fpus_per_core: {card.lanes} clock_rate_ghz: {card.gigahertz}
            threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
            shared_memory_per_block: 49152 shared_memory_per_core: {card.shared_kib << 10}
            shared_memory_per_block_optin: {(card.shared_kib - 1) << 10}
            registers_per_core_limit: 65536 registers_per_block_limit: 65536
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
            device_memory_size: {card.mebibytes << 20} l2_cache_size: {card.cache_mib << 20}
            memory_bandwidth: {card.gigabytes_a_second * 10**9}
        }}"""


def _kind(name: str) -> str:
    return f"offline {name.upper()}"


def offline_devices(card: str, count: int = 1) -> list[Any]:
    """GPUs that this machine does not have, for `mesh(devices=...)`. Programs compile for them, and cannot run.

    It needs funcnn's `gpu-compiler` extra, and `JAX_PLATFORMS=cpu` in the environment.

    Args:
        card: "h100" or "a100", each with 80 GB.
        count: How many: up to 8, or whole hosts of 8.
    """
    if not isinstance(card, str) or card.lower() not in _CARDS:
        raise ValueError(f"expected one of the cards {list(_CARDS)}, got {card!r}.")
    name, count = card.lower(), operator.index(count)
    if count < 1 or (count > _CARDS_IN_A_HOST and count % _CARDS_IN_A_HOST):
        raise ValueError(f"expected 1 to 8 cards, or whole hosts of 8, got {count}.")
    layout = f"{-(-count // _CARDS_IN_A_HOST)}x1x{min(count, _CARDS_IN_A_HOST)}"
    jax.devices()  # JAX loads its plugins with its first backend.
    try:
        found = topologies.get_topology_desc(
            name, "cuda", target_config=_target(name, _CARDS[name]), topology=layout
        )
    except NotImplementedError as error:
        raise _no_compiler() from error
    return found.devices


def _no_compiler() -> Exception:
    plugins = importlib.metadata.entry_points(group="jax_plugins")
    if any("cuda" in plugin.name for plugin in plugins):
        return RuntimeError(
            "JAX's CUDA plugin is installed but did not load. On a machine without a GPU, set JAX_PLATFORMS=cpu "
            "before Python starts."
        )
    return ImportError(
        "offline devices need XLA's GPU compiler, from funcnn's `gpu-compiler` extra (Linux only). Install it with: "
        f'pip install "jax[cuda13-local]=={jax.__version__}" nvidia-cuda-nvcc, and set JAX_PLATFORMS=cpu.'
    )


@dataclass(frozen=True)
class Estimate:
    """What one run of a compiled program takes on each device, in bytes. It prints as a table.

    Attributes:
        device: The kind of device.
        count: How many devices the program spans.
        arguments: For a training step: the weights, the optimizer's state and the batch.
        temporary: Activations, gradients, gathered weights and the libraries' scratch space.
        results: The results that do not take the place of a donated argument.
        capacity: The memory of an offline card, and None for other devices.
        collectives: As `collectives` counts them.
        compiled: The program, whose `as_text()` shows the kernels that XLA chose.
    """

    device: str
    count: int
    arguments: int
    temporary: int
    results: int
    capacity: int | None
    collectives: dict[str, Traffic]
    compiled: jax.stages.Compiled = field(repr=False, compare=False)

    @property
    def memory(self) -> int:
        """The arguments, the temporary memory and the results together."""
        return self.arguments + self.temporary + self.results

    @property
    def traffic(self) -> int:
        """The bytes of all collectives."""
        return sum(traffic.bytes for traffic in self.collectives.values())

    def __str__(self) -> str:
        share = f"{self.memory / self.capacity:.0%} of the card" if self.capacity else ""
        rows = [
            ("arguments", self.arguments, ""),
            ("temporary", self.temporary, ""),
            ("results", self.results, ""),
            ("all memory", self.memory, share),
            *((kind, size, f"{count} calls") for kind, (count, size) in self.collectives.items()),
            ("all collectives", self.traffic, ""),
        ]
        lines = (f"  {name:<21}{size / 2**30:8.2f}  {note}".rstrip() for name, size, note in rows)
        return "\n".join([f"GiB on each device of {self.count} x {self.device}", *lines])


def estimate(step: Any, *args: Any, compiler_options: Mapping[str, Any] | None = None) -> Estimate:
    """Compiles `step(*args)` for the devices that its arguments are placed on, and runs nothing.

    Args:
        step: From `train_step`, `eval_step` or `jax.jit`.
        *args: Its arguments. For `offline_devices` they are `jax.ShapeDtypeStruct`s that a `Plan` has placed.
        compiler_options: XLA's options, as in `{"xla_gpu_enable_triton_gemm": False}`.
    """
    if not hasattr(step, "lower"):
        raise TypeError(
            f"expected a step from train_step, eval_step or jax.jit, got {type(step).__name__}. Wrap it in jax.jit."
        )
    lowered = step.lower(*args)
    with warnings.catch_warnings():
        # JAX caches a program for offline devices, fails to load it onto them, and then compiles it again.
        warnings.filterwarnings("ignore", "Error reading persistent compilation cache.*with a Client")
        # Autotuning times kernels on a card.
        compiled = lowered.compile({"xla_gpu_autotune_level": 0, **(compiler_options or {})})
    placements = jax.tree.leaves((compiled.input_shardings, compiled.output_shardings))
    devices = {device for sharding in placements for device in sharding.device_set} or {jax.devices()[0]}
    kind = next(iter(devices)).device_kind
    memory = compiled.memory_analysis()
    return Estimate(
        device=kind,
        count=len(devices),
        arguments=memory.argument_size_in_bytes,
        temporary=memory.temp_size_in_bytes,
        results=memory.output_size_in_bytes - memory.alias_size_in_bytes,
        capacity=next((card.mebibytes << 20 for name, card in _CARDS.items() if _kind(name) == kind), None),
        collectives=collectives(compiled),
        compiled=compiled,
    )
