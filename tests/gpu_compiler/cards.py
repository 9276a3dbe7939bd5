import jax

from funcnn.sharding import Plan, mesh, offline_devices

CARDS = ["h100", "a100"]
# Most of the time goes into optimising machine code that never runs. Kernels, buffers and collectives stay the same.
QUICKLY = {"xla_backend_optimization_level": 0, "xla_gpu_disable_gpuasm_optimizations": True}


def plan_on(card, count=1, **settings):
    return Plan(mesh(devices=offline_devices(card, count), data=count), **settings)


def abstract(tree):
    return jax.eval_shape(lambda tree: tree, tree)
