"""`fn.data.batches` gives a loader's batches on the devices, and a run resumes from its position."""

import _thread
import itertools
import json
import threading
import weakref

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import funcnn as fn
import funcnn.functional as F
from tests.core.toys import KEY, assert_same
from tests.data import ids, normal

X, Y = normal(10, 4), ids(3, 10)


def numbered(count):
    return (np.full(2, number) for number in range(count))


def firsts(batches):
    return [int(np.asarray(batch)[0]) for batch in batches]


def readers():
    return [thread for thread in threading.enumerate() if thread.name == "funcnn.data"]


class Pipeline:
    """As in Grain, the position belongs to the iterator."""

    def __iter__(self):
        return Cursor()


class Cursor:
    def __init__(self):
        self.state = {"next": 0, "opaque": (b"\xff", {3: np.arange(2)})}

    def __iter__(self):
        return self

    def __next__(self):
        if (start := self.state["next"]) >= len(X):
            raise StopIteration
        self.state["next"] += 3
        return X[start : start + 3], Y[start : start + 3]

    def get_state(self):
        return self.state

    def set_state(self, state):
        assert state["opaque"][0] == b"\xff" and state["opaque"][1][3].tolist() == [0, 1]
        self.state = state


class Stateful:
    """As in torchdata, the position belongs to the loader."""

    def __init__(self):
        self.start = 0

    def __iter__(self):
        while self.start < len(X):
            self.start += 3
            yield X[self.start - 3 : self.start], Y[self.start - 3 : self.start]
        self.start = 0

    def state_dict(self):
        return {"start": self.start}

    def load_state_dict(self, state):
        self.start = state["start"]


class Rewound:
    """A loader that is its own iterator, and starts again in `__iter__`."""

    def __iter__(self):
        self.start = 0
        return self

    def __next__(self):
        if self.start >= len(X):
            self.start = 0
            raise StopIteration
        self.start += 3
        return X[self.start - 3 : self.start], Y[self.start - 3 : self.start]


class Circular(Rewound):
    """One that starts again only after its end."""

    start = 0

    def __iter__(self):
        return self


def data_loader(noise=0.0, seed=None):
    torch = pytest.importorskip("torch")

    def collate(rows):
        x, y = torch.utils.data.default_collate(rows)
        return x + noise * torch.randn_like(x) if noise else x, y

    generator = None if seed is None else torch.Generator().manual_seed(seed)
    rows = list(zip(X, Y.tolist(), strict=True))
    return torch.utils.data.DataLoader(rows, 3, shuffle=True, collate_fn=collate, generator=generator)


def test_each_pass_over_a_data_loader_is_an_epoch_on_the_mesh():
    batches = fn.data.batches(data_loader(seed=0), fn.sharding.Plan(fn.sharding.mesh(data=3)))
    plain = data_loader(seed=0)
    for epoch in range(2):
        assert (len(batches), batches.epoch) == (4, epoch)
        given = list(batches)
        assert [x.sharding.spec for x, _ in given] == [P("data")] * 3 + [P()]
        assert_same(given, [(x.numpy(), y.numpy()) for x, y in plain])
    assert not readers()


@pytest.mark.parametrize("loader", [Rewound, Circular])
def test_a_loader_that_is_its_own_iterator_gives_every_batch_in_each_pass(loader):
    batches = fn.data.batches(loader())
    for _ in range(2):
        assert_same(list(itertools.islice(batches, 9)), list(loader()))


def test_it_reads_ahead_of_the_consumer_and_no_further():
    read, third = [], threading.Event()

    def loader():
        for number in range(9):
            read.append(number)
            if number == 2:
                third.set()
            yield np.full(2, number)

    batches = fn.data.batches(loader(), prefetch=2)
    for batch in batches:
        assert isinstance(batch, jax.Array) and third.wait(30)
        break
    assert (read, readers()) == ([0, 1, 2], [])
    assert firsts(batches) == list(range(1, 9))
    with pytest.raises(TypeError, match="no len"):
        len(batches)


@pytest.mark.parametrize("on_mesh", [False, True])
def test_a_loader_may_reuse_its_buffer(on_mesh):
    def loader():
        buffer = np.zeros((512, 256), np.float32)
        for number in range(20):
            buffer[...] = number
            yield buffer

    batches = list(fn.data.batches(loader(), fn.sharding.Plan(fn.sharding.mesh(data=2)) if on_mesh else None))
    assert [np.unique(batch).tolist() for batch in batches] == [[number] for number in range(20)]


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize(("bad", "error"), [(lambda: 1 / 0, ZeroDivisionError), (lambda: "text", TypeError)])
def test_an_error_arrives_after_the_batches_before_it(prefetch, bad, error):
    seen = []
    with pytest.raises(error):
        for batch in fn.data.batches(
            (bad() if n == 3 else np.full(2, n) for n in range(9)), prefetch=prefetch
        ):
            seen += firsts([batch])
    assert (seen, readers()) == ([0, 1, 2], [])


def test_an_interrupt_ends_the_thread_and_loses_no_batch():
    def loader():
        yield from numbered(1)
        started.wait(30)
        _thread.interrupt_main()
        yield from itertools.islice(numbered(4), 1, None)

    started, seen = threading.Event(), []
    batches = fn.data.batches(loader())
    with pytest.raises(KeyboardInterrupt):
        for batch in batches:
            seen += firsts([batch])
            started.set()
            while True:
                pass
    assert (readers(), seen + firsts(batches)) == ([], [0, 1, 2, 3])


def test_a_break_lets_go_of_the_loaders_iterator():
    class Loader:
        def __iter__(self):
            self.iterator = weakref.ref(iterator := numbered(9))
            return iterator

    batches = fn.data.batches(loader := Loader())
    assert firsts(itertools.islice(batches, 2)) == [0, 1]
    assert loader.iterator() is None and firsts(batches) == list(range(9))


def test_the_thread_has_the_consumers_settings():
    with jax.enable_x64(True), jax.default_device(jax.devices()[1]):
        (batch,) = fn.data.batches([np.array([2**40])])
        assert (np.asarray(batch).tolist(), batch.devices()) == ([2**40], {jax.devices()[1]})
    with jax.set_mesh(mesh := jax.make_mesh((2,), ("data",))):
        (batch,) = fn.data.batches([X], fn.sharding.Plan(mesh))
    assert jax.typeof(batch).sharding.spec == P("data", None)


def test_a_position_that_the_user_can_read_is_not_ahead():
    cursor, stateful = Cursor(), Stateful()
    assert [cursor.get_state()["next"] for _ in fn.data.batches(cursor)] == [3, 6, 9, 12]
    assert [stateful.state_dict()["start"] for _ in fn.data.batches(stateful)] == [3, 6, 9, 12]


LOADERS = {
    "a list": lambda: list(Cursor()),
    "a pipeline": Pipeline,
    "its iterator": Cursor,
    "a stateful loader": Stateful,
    "its own iterator": Rewound,
    "a generator": lambda: (batch for batch in Cursor()),
    "a shuffled DataLoader": data_loader,
    "with a generator": lambda: data_loader(seed=0),
    "with augmentations": lambda: data_loader(noise=1.0),
}


def history(batches, between=lambda: None):
    """Each batch of the rest of two epochs, and after each batch and epoch how many came so far and the state."""
    seen, states = [], []
    for _ in range(batches.epoch, 2):
        for x, _ in batches:
            seen.append(np.asarray(x).tolist())
            between()
            states.append((len(seen), json.loads(json.dumps(batches.state_dict()))))
        states.append((len(seen), batches.state_dict()))
    return seen, states


@pytest.mark.parametrize("name", LOADERS)
def test_a_new_loader_goes_on_from_any_position(name):
    # Another DataLoader, such as one for evaluation, draws from PyTorch's generator too.
    between = (lambda: iter(data_loader())) if name == "a shuffled DataLoader" else lambda: None
    whole = fn.data.batches(LOADERS[name]())
    start = whole.state_dict()
    seen, states = history(whole, between)
    for count, state in [(0, start), *states[: 4 if name == "a generator" else None]]:
        resumed = fn.data.batches(LOADERS[name]())
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        assert history(resumed, between)[0] == seen[count:]


def test_a_run_resumes_in_the_middle_of_an_epoch_bit_for_bit(tmp_path):
    model, opt = fn.Sequential(fn.Dropout(0.2), fn.Linear(4, 3)), fn.optim.adam(0.1)
    loss = lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])  # noqa: E731
    step = fn.train_step(model, loss, opt)

    def train(folder, stop=None):
        run, batches = (
            fn.TrainState.create(model.init(KEY), opt, rng=KEY),
            fn.data.batches(data_loader(seed=0)),
        )
        with fn.checkpoint.Manager(folder) as manager:
            if manager.latest_step() is not None:
                run = manager.restore(run)
                batches.load_state_dict(manager.extra())
            for _ in range(batches.epoch, 3):
                for batch in batches:
                    run, _ = step(run, batch)
                    if run.step == stop:
                        return manager.save(stop, run, extra=batches.state_dict())
        return run.params, run.step

    train(tmp_path / "stopped", stop=6)
    assert_same(train(tmp_path / "stopped"), train(tmp_path / "whole"))


@pytest.mark.parametrize(
    ("loader", "message"),
    [([Y, Y, Y], "batch 2 has other values"), ([X], "fewer than 2"), (Stateful(), "another kind of loader")],
)
def test_a_loader_that_does_not_repeat_the_saved_pass_is_refused(loader, message):
    saved, resumed = fn.data.batches([X, X, X]), fn.data.batches(loader)
    list(itertools.islice(saved, 2))
    with pytest.raises(ValueError, match=message):
        resumed.load_state_dict(saved.state_dict())
        list(resumed)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: fn.data.batches({"x": X}), r"pass \[batch\]"),
        (lambda: fn.data.batches(numbered), "got function"),
        (lambda: fn.data.batches([], fn.sharding.mesh(data=2)), "Plan or None"),
        (lambda: fn.data.batches([], prefetch=-1), "0 or more"),
        (lambda: fn.data.batches([]).load_state_dict({"next": 3}), r"what state_dict\(\)"),
    ],
)
def test_misuse_names_its_cause(action, message):
    with pytest.raises((TypeError, ValueError), match=message):
        action()
