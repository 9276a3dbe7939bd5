"""How each library trains a workload, in the fastest form known for it.

A trainer's constructor makes the parameters. `prepare` makes the optimizer and the step, and `step` takes one and
returns its loss without waiting for the device.
"""

import itertools

RATE, DECAY = 1e-3, 0.01


class _Jax:
    def __init__(self):
        import jax

        self.jax = jax
        self.device = jax.devices()[0]
        self.device_name = self.device.device_kind
        self.loss = None
        if self.device.platform == "gpu":  # Every library gets TF32 there.
            jax.config.update("jax_default_matmul_precision", "tensorfloat32")

    def wait(self):
        # A step's results are all ready at once, and walking a nested run would count against its library.
        self.jax.block_until_ready(self.run if self.loss is None else self.loss)

    def step(self):
        self.run, self.loss = self.update(self.run, self.batch)
        return self.loss

    def device_peak(self):
        return (self.device.memory_stats() or {}).get("peak_bytes_in_use")

    def prepare_with_optax(self, batch, forward):
        """Plain `jax.jit` with donation, over flat lists of arrays, which cost a call the least."""
        import optax

        jax, optimizer = self.jax, optax.adamw(RATE, weight_decay=DECAY)
        params, state = self.run
        self.run, tree = jax.tree.flatten((params, state, optimizer.init(params)))
        self.batch = jax.device_put(batch)

        def loss(params, state, x, y):
            logits, state = forward(params, state, x)
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), state

        def update(leaves, batch):
            params, state, moments = tree.unflatten(leaves)
            (value, state), grads = jax.value_and_grad(loss, has_aux=True)(params, state, *batch)
            updates, moments = optimizer.update(grads, moments, params)
            return jax.tree.leaves((optax.apply_updates(params, updates), state, moments)), value

        self.update = jax.jit(update, donate_argnums=0)


class Funcnn(_Jax):
    modules = ("funcnn",)

    def create(self, workload):
        self.model = workload.funcnn()
        self.run = self.model.init(self.jax.random.key(0)), self.model.init_state()

    def prepare(self, batch):
        import funcnn as fn

        def loss(model, batch):
            logits = model(batch[0])
            return fn.functional.cross_entropy(logits.reshape(-1, logits.shape[-1]), batch[1].reshape(-1))

        optimizer, (params, state) = fn.optim.adamw(RATE, weight_decay=DECAY), self.run
        self.run = fn.TrainState.create(params, optimizer, state=state)
        self.update = fn.train_step(self.model, loss, optimizer)
        self.batch = self.jax.device_put(batch)

    def step(self):
        self.loss = super().step()["loss"]
        return self.loss


class Flax(_Jax):
    modules = ("flax.nnx", "optax")

    def create(self, workload):
        from flax import nnx

        self.graph, *self.run = nnx.split(workload.flax(nnx.Rngs(0)), nnx.Param, ...)

    def prepare(self, batch):
        from flax import nnx

        def forward(params, state, x):
            model = nnx.merge(self.graph, params, state, copy=True)
            return model(x), nnx.state(model, nnx.Not(nnx.Param))

        x, y = batch
        self.prepare_with_optax((x.transpose(0, 2, 3, 1).copy() if x.ndim == 4 else x, y), forward)


class Equinox(_Jax):
    modules = ("equinox", "optax")

    def create(self, workload):
        import equinox as eqx

        root = self.jax.random.key(0)
        keys = (self.jax.random.fold_in(root, i) for i in itertools.count())
        model, state = eqx.nn.make_with_state(workload.equinox)(keys)
        params, self.static = eqx.partition(model, eqx.is_inexact_array)
        self.run = params, state

    def prepare(self, batch):
        import equinox as eqx

        def forward(params, state, x):
            model = eqx.combine(params, self.static)
            return self.jax.vmap(model, in_axes=(0, None), out_axes=(0, None), axis_name="batch")(x, state)

        self.prepare_with_optax(batch, forward)


class Torch:
    """Eager, with the fused optimizer. Images are channels last unless `flip_layout` finds that slower."""

    modules = ("torch", "torch._dynamo")

    def __init__(self):
        import torch

        self.torch = torch
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.device_name = torch.cuda.get_device_name() if self.device == "cuda" else "cpu"
        torch.manual_seed(0)
        torch.set_float32_matmul_precision("high" if self.device == "cuda" else "highest")

    def create(self, workload):
        self.model = workload.torch().to(self.device)

    def prepare(self, batch):
        x, y = (self.torch.from_numpy(array).to(self.device) for array in batch)
        self.x, self.y = x, y.long()
        self.flip_layout()

    def flip_layout(self):
        """Moves images and weights to the other memory format, and starts the optimizer afresh."""
        if self.x.ndim == 4:
            layout = self.torch.channels_last if self.x.is_contiguous() else self.torch.contiguous_format
            self.x = self.x.contiguous(memory_format=layout)
            self.model.to(memory_format=layout)
        self.optimizer = self.torch.optim.AdamW(self.model.parameters(), RATE, weight_decay=DECAY, fused=True)

    def loss(self, x, y):
        return self.torch.nn.functional.cross_entropy(self.model(x).flatten(0, -2), y.flatten())

    def step(self):
        self.optimizer.zero_grad()
        loss = self.loss(self.x, self.y)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def wait(self):
        if self.device == "cuda":
            self.torch.cuda.synchronize()

    def device_peak(self):
        return self.torch.cuda.max_memory_allocated() if self.device == "cuda" else None


class TorchCompile(Torch):
    def prepare(self, batch):
        super().prepare(batch)
        self.loss = self.torch.compile(self.loss, dynamic=False)


TRAINERS = {"funcnn": Funcnn, "flax": Flax, "equinox": Equinox, "torch": Torch, "torch.compile": TorchCompile}
