"""Which parameters each of a run's optimizers has, and which of them a step trains."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import optax

from funcnn.core.paths import Tree, flatten, listing, matches, nest, suggestion
from funcnn.optim.stored import is_optimizer

Globs = str | Sequence[str]
Optimizers: TypeAlias = optax.GradientTransformation | Mapping[Any, optax.GradientTransformation]


@dataclass(frozen=True)
class Share:
    """One optimizer and the names of its parameters. Its state is `opt_state[key]`, or all of it if `key` is None."""

    key: str | None
    opt: optax.GradientTransformation
    names: Collection[str]

    def of(self, tree: Tree) -> Tree:
        """This optimizer's part of a tree like `params`."""
        return nest({name: leaf for name, leaf in flatten(tree).items() if name in self.names})

    def state_in(self, opt_state: Any) -> Any:
        """This optimizer's part of a run's `opt_state`."""
        return opt_state if self.key is None else opt_state[self.key]


def joined(states: Mapping[str | None, Any]) -> Any:
    """A run's `opt_state`, from the state of each share by its key."""
    return states[None] if None in states else dict(states)


def check_optimizers(opt: Any) -> None:
    """Raises unless `opt` is an optax optimizer, or a dict of them by glob."""
    if isinstance(opt, Mapping) and not opt:
        raise ValueError("expected {glob: optimizer}, got an empty dict.")
    for globs, one in opt.items() if isinstance(opt, Mapping) else [("*", opt)]:
        if not is_optimizer(one):
            raise TypeError(
                "expected an optimizer, such as fn.optim.adamw(1e-3), or {glob: optimizer}, "
                f"got {type(one).__name__}{'' if one is opt else f' for {globs!r}'}."
            )
        _listed(globs, "an optimizer's key")


def shares_of(opt: Optimizers, learned: Tree) -> list[Share]:
    """Gives each parameter to the first optimizer that matches it. A frozen one, which is None, needs none."""
    left = flatten(learned)
    if not isinstance(opt, Mapping):
        return [Share(None, opt, left.keys())]
    names, shares = list(left), []
    for globs, one in opt.items():
        own = chosen(globs, names, "an optimizer's key") & left.keys()
        if not own:
            raise ValueError(
                f"the optimizer for {globs!r} gets no parameter: earlier globs match them all, and the first "
                "match wins. Move it up."
            )
        shares.append(Share(globs if isinstance(globs, str) else " ".join(globs), one, own))
        left = {name: leaf for name, leaf in left.items() if name not in own}
    if orphans := [name for name, leaf in left.items() if leaf is not None]:
        raise ValueError(
            f'no optimizer\'s glob matches {listing(orphans)}. End with an optimizer for "*", or freeze them '
            "with fn.freeze and pass that model to TrainState.create as model=, and to train_step."
        )
    return shares


def chosen(globs: Globs, names: Collection[str], label: str) -> set[str]:
    """The names that any of the globs match. Raises for one that matches none."""
    found: set[str] = set()
    for glob in _listed(globs, label):
        hits = {name for name in names if matches(name, glob)}
        if not hits:
            is_module = any(matches(name, f"{glob}.*") for name in names)
            hint = f" For a module's parameters, write '{glob}.*'." if is_module else suggestion(glob, names)
            raise ValueError(
                f"{glob!r}, in {label}, matches no parameter.{hint} The paths include {listing(names)}. "
                "A tied weight has only its first path, and the layers of a Scan have no index."
            )
        found |= hits
    return found


def _listed(globs: Any, label: str) -> list[str]:
    found = list(globs) if isinstance(globs, Iterable) and not isinstance(globs, str) else [globs]
    if not found or not all(isinstance(glob, str) for glob in found):
        raise TypeError(f'{label} must be a glob, such as "head.*", or a tuple of globs, got {globs!r:.200}.')
    return found
