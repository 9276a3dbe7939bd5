"""What an optimizer sees of a model's stored leaves.

A `Scan` stacks its layers' weights, and tensor parallelism pads and folds some. An optimizer that treats all elements
alike can work on those arrays, and so can those of `funcnn.optim`, which are told their forms. Any other that reads
shapes or takes a norm of each weight, as LAMB does, gets them as a state dict holds them: one array for each layer.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params
from jax.sharding import NamedSharding, PartitionSpec

from funcnn.core import Module
from funcnn.core.forms import Shape
from funcnn.core.paths import Tree, flatten, nest
from funcnn.core.slots import Slot, slots
from funcnn.optim.stored import Form, telling
from funcnn.optim.transform import KNOWS_FORMS

# Whether these appear depends on the number of dimensions, even in a formula that does not.
_BY_RANK = ("broadcast_in_dim", "reshape", "squeeze", "convert_element_type", "reduce_sum")
_MIXING = ("reduce_", "dot_general", "cum", "sort", "arg")

_Sources = frozenset[str]


@dataclass(frozen=True)
class View:
    """Maps trees of decoded arrays, with None for frozen leaves. The optimizer sees `unfolded` layer by layer.

    `forms` has the form of each leaf that it sees. Without them, each is taken for one plain weight.
    """

    unfolded: tuple[Slot, ...] = ()
    forms: Mapping[str, Form] = field(default_factory=dict)

    @classmethod
    def of(
        cls, model: Module, opt: optax.GradientTransformation, learned: Tree, places: Any = None
    ) -> "View":
        """The view in which `opt` moves `learned` as it would move the plain model's parameters."""
        values, at = flatten(learned), flatten(places or {})
        own = [slot for slot in slots(model).values() if slot.is_param and slot.name in values]
        # The first array of an encoded leaf holds its values.
        forms = {slot.name: Form.of(slot, *jax.tree.leaves(at.get(slot.name))[:1]) for slot in own}
        formed = tuple(
            slot for slot in own if values[slot.name] is not None and slot.shape != slot.leaf.shape
        )
        if not formed or not _reads_shapes(opt, values, forms, formed):
            return cls((), forms)
        layers = {key: Form(slot.leaf.shape) for slot in formed for key in cls(formed).names(slot.name)}
        view = cls(formed, forms | layers)
        try:
            jax.eval_shape(partial(view.start, opt), learned)
        except ValueError as error:
            raise ValueError(
                "this optimizer's step depends on the shape or the norm of each weight, so it gets each layer's "
                f"weight under its state-dict key, such as {view.names(formed[0].name)[0]!r}. Its masks, labels or "
                "groups do not fit those keys: give masks and labels as functions of the parameters."
            ) from error
        return view

    def told(self, opt: optax.GradientTransformation) -> optax.GradientTransformation:
        """`opt`, for trees from `seen`. It takes extra arguments."""
        return telling(opt, self.forms)

    def start(self, opt: optax.GradientTransformation, params: Tree) -> Any:
        """The first state of `opt`."""
        return self.told(opt).init(self.seen(params))

    def seen(self, tree: Tree) -> Tree:
        """A tree like `params`, as the optimizer gets it. Abstract leaves keep what they can of their placement."""
        values = flatten(tree)
        for slot in self.unfolded:
            leaf = values.pop(slot.name)
            for layer in np.ndindex(slot.stack):
                is_abstract = isinstance(leaf, jax.ShapeDtypeStruct)
                values[slot.keys(layer)[0]] = (
                    _one_layer(slot, leaf) if is_abstract else slot.logical(leaf, layer)
                )
        return nest(values)

    def stored(self, tree: Tree) -> Tree:
        """The inverse of `seen`."""
        values = flatten(tree)
        for slot in self.unfolded:
            layers = [values.pop(slot.keys(layer)[0]) for layer in np.ndindex(slot.stack)]
            if slot.leaf.layout is not None:
                layers = list(map(slot.leaf.layout.pack, layers))
            values[slot.name] = jnp.stack(layers).reshape(slot.shape)
        return nest(values)

    def names(self, name: str) -> list[str]:
        """The names under which the optimizer sees a leaf."""
        slot = next((slot for slot in self.unfolded if slot.name == name), None)
        return [name] if slot is None else [slot.keys(layer)[0] for layer in np.ndindex(slot.stack)]


def _one_layer(slot: Slot, leaf: Any) -> jax.ShapeDtypeStruct:
    sharding = None
    if slot.leaf.layout is None and isinstance(leaf.sharding, NamedSharding):
        sharding = leaf.sharding.update(spec=PartitionSpec(*leaf.sharding.spec[len(slot.stack) :]))
    return jax.ShapeDtypeStruct(slot.leaf.shape, leaf.dtype, sharding=sharding)


def _reads_shapes(
    opt: optax.GradientTransformation, values: Tree, forms: Mapping[str, Form], formed: tuple[Slot, ...]
) -> bool:
    """Whether `opt` runs other operations on one plain layer than on the stored leaves, or mixes a leaf's layers."""

    def read(plain: Mapping[str, Form]) -> tuple[_Reading, list[_Sources]]:
        # Leaves that were computed as one batch would all seem to come from each other.
        apart = {name: replace(form, place=None, apart=name) for name, form in {**forms, **plain}.items()}
        told = telling(opt, apart)
        params = {
            name: None if leaf is None else jax.ShapeDtypeStruct(apart[name].stored, leaf.dtype)
            for name, leaf in values.items()
        }

        def update(params: Tree, grads: Tree) -> Any:
            updates, state = told.update(nest(grads), told.init(nest(params)), nest(params), value=0.0)
            return jax.tree.map(lambda new, old: new.reshape(old.shape), flatten(updates), params), state

        reading = _Reading({slot.name: slot for slot in formed})
        names = [frozenset([name]) for name in sorted(params) if params[name] is not None]
        # What the state comes from shows where labels sent each leaf, even if no operation on it is noted.
        return reading, reading.follow(jax.make_jaxpr(update)(params, params).jaxpr, names + names)

    try:
        plain, plain_sources = read({slot.name: Form(slot.leaf.shape or (1,)) for slot in formed})
    except (TypeError, ValueError):
        return False  # Its masks, labels or factors, such as a rate for each layer, were made for the stored arrays.
    try:
        stored, sources = read({})
    except (TypeError, ValueError):
        return True
    return stored.mixes or stored.formula != plain.formula or sources != plain_sources


@dataclass
class _Reading:
    """What an optimizer's program does, apart from the parts that are known to suit stored leaves.

    Attributes:
        formula: Each operation, with its constants and the leaves that it works on.
        mixes: Whether a leaf of `formed` is reduced along some dimensions, or a stack is combined with a number
            that comes from that stack alone, unlike a global norm.
    """

    formed: Mapping[str, Slot]
    formula: list[tuple[str, str, _Sources]] = field(default_factory=list)
    mixes: bool = False

    def follow(self, jaxpr: Jaxpr, given: list[_Sources], known: bool = False) -> list[_Sources]:
        """The leaves that each result comes from, if the last arguments come from those `given`."""
        sources = dict(zip(reversed(jaxpr.invars), reversed(given), strict=False))

        def of(atom: Any) -> _Sources:
            return frozenset() if isinstance(atom, Literal) else sources.get(atom, frozenset())

        for eqn in jaxpr.eqns:
            is_known = known or KNOWS_FORMS in str(eqn.source_info.name_stack)
            inputs = list(map(of, eqn.invars))
            if bodies := list(jaxprs_in_params(eqn.params)):
                found = [self.follow(body, inputs, is_known) for body in bodies]
                results = [frozenset().union(*each) for each in zip(*found, strict=False)]
            else:
                # An array that is scaled by a global norm is still its own leaf's.
                gives_array = any(map(_shape, eqn.outvars))
                origin = frozenset().union(
                    *(of(atom) for atom in eqn.invars if _shape(atom) or not gives_array)
                )
                if is_known and not origin:
                    origin = frozenset().union(*inputs)
                results = [origin] * len(eqn.outvars)
                if not is_known:
                    self._note(eqn, inputs, origin)
            sources |= zip(eqn.outvars, results, strict=False)
        return list(map(of, jaxpr.outvars))

    def _note(self, eqn: JaxprEqn, inputs: list[_Sources], origin: _Sources) -> None:
        name, shapes = eqn.primitive.name, [_shape(var) for var in eqn.outvars]
        if name not in _BY_RANK:
            self.formula.append((name, str([a.val for a in eqn.invars if isinstance(a, Literal)]), origin))
        if name.startswith(_MIXING) and any(shapes) and origin & self.formed.keys():
            self.mixes = True
        for atom, leaves in zip(eqn.invars, inputs, strict=True):
            slot = self.formed.get(min(leaves)) if len(leaves) == 1 and not _shape(atom) else None
            if slot is not None and slot.stack and slot.shape in shapes:
                self.mixes = True


def _shape(atom: Any) -> Shape:
    return getattr(atom.aval, "shape", ())
