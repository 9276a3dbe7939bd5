"""The loops of `generate`. A step takes only device arrays, so the host queues steps ahead of the one that it reads."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from funcnn.models import prompts
from funcnn.models.beams import Beams, Search, advance
from funcnn.models.generation_config import Options
from funcnn.models.restrictions import Restrictions
from funcnn.models.sampling import NAN, Progress, Sampling, check_chosen, choose
from funcnn.train.placement import home

# A token for each row, and perhaps their log-probabilities.
Column = tuple[np.ndarray, np.ndarray | None]
# How many steps are queued beyond the one that the host reads. They are wasted at an early end, and on a CPU they
# take the cores from what follows. The number is fixed, so that all processes run the same steps.
_AHEAD, _AHEAD_ON_CPU = 4, 1


@dataclasses.dataclass
class Run:
    """A model that has read its prompts, and how to go on for at most `count` tokens."""

    decode: Callable[..., Any]
    logits: Array
    cache: Any
    count: int
    rules: Restrictions
    history: np.ndarray | None
    draw: Sampling | None

    def steps(
        self, select: Callable[..., Any], so_far: Any, *more: Any, read: Callable[[Any], Any]
    ) -> Iterator[Any]:
        """Alternates `select` and the model. Yields each state of the former, with `read` of it on the host."""
        so_far, *settings = _beside(self.logits, (so_far, self.rules, self.draw, *more))
        ahead = _AHEAD_ON_CPU if next(iter(self.logits.devices())).platform == "cpu" else _AHEAD
        queue: collections.deque[Any] = collections.deque()
        for step in range(1, self.count + 1):
            so_far, tokens, *parents = select(self.logits, so_far, *settings)
            queue.append((so_far, jax.copy_to_host_async(read(so_far))))
            if step < self.count:
                self.logits, self.cache = self.decode(tokens, self.cache, *parents)
            while len(queue) >= (ahead if step < self.count else 1):
                state, wanted = queue.popleft()
                yield state, jax.device_get(wanted)


def _beside(logits: Array, tree: Any) -> Any:
    """`tree`, on the devices that hold the logits."""
    if (place := home(logits)) is None:
        return jax.device_put(tree)
    # `device_put` cannot spread a random key over several processes.
    return jax.jit(_same, out_shardings=place)(tree)


def _same(tree: Any) -> Any:
    return tree


def token_by_token(run: Run, with_log_probs: bool) -> Iterator[Column]:
    """The columns of greedy or sampled rows, each as soon as it exists."""
    rows = len(run.logits)
    log_probs = np.zeros(rows, np.float32) if with_log_probs else None
    start = Progress(np.int32(0), run.history, np.zeros(rows, np.int32), log_probs)
    return (column for _, column in run.steps(choose, start, read=lambda now: (now.tokens, now.log_probs)))


def searched(run: Run, o: Options, ends: Sequence[int]) -> Iterator[Column]:
    """The columns of each prompt's best beams."""
    beams, search = o.num_beams or 1, Search.of(o, ends, run.count)
    start = Beams.start(len(run.logits) // beams, beams, prompts.bucket(run.count), run.history)
    steps = run.steps(advance, start, search, read=lambda now: (now.done, now.broken))
    last = next(now for now, (done, broken) in steps if broken or done.all())
    check_chosen(np.where(last.broken, NAN, 0))
    scores, tokens, log_probs = (x[:, : o.num_return_sequences or 1] for x in jax.device_get(last.finished))
    # Where the restrictions leave fewer texts than are wanted, the best one comes again.
    tokens, log_probs = (
        np.where(scores[..., None] > -np.inf, x, x[:, :1]).reshape(scores.size, -1).T[: run.count]
        for x in (tokens, log_probs)
    )
    return zip(tokens, log_probs, strict=True)
