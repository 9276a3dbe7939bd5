"""One case for `test_forms.py`. Each family lists its own as `ROWS`, in a `rows_*.py` beside this file."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """A function of floating-point arrays that reaches a form, usually through `funcnn.functional`.

    Attributes:
        name: The test's id.
        function: Closes over whatever is not floating point.
        shapes: Of its arguments, which are drawn from a normal distribution. The first has an even batch first.
        platform: The form's. Other forms than the CPU's are only lowered.
        context: Makes a context to run in, such as one that pretends to have a GPU.
        every_transform: False for a further branch of a form that has a row: only values and gradients are compared.
    """

    name: str
    function: Callable
    shapes: list[tuple[int, ...]]
    platform: str = "cpu"
    dtype: str = "float32"
    tol: float = 1e-4
    context: Callable = nullcontext
    every_transform: bool = True
