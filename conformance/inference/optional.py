"""Optional tensors that the example leaves out. The search finds a shape for each by trying."""

from collections.abc import Mapping
from itertools import product

from conformance.declaration.draw import Draw, Guess, Kind
from conformance.declaration.specs import Floats, Mask, Spec
from conformance.generator.axes import CONSTANT, GIVEN, VARIABLE, form_axis, role_axis

Shapes = Mapping[str, tuple[int, ...]]


def optional_tensor(draw: Draw, name: str, examples: Shapes, shapes: Shapes) -> Spec | None:
    """`examples` and `shapes` are those of the other tensors, in the example and in this call."""
    shape = draw.option(form_axis(name), _forms(examples, shapes), kind=Kind.ASSUMPTION)
    role = draw.option(role_axis(name), [VARIABLE, CONSTANT], kind=Kind.ASSUMPTION)
    if shape is None or not draw.option(name, {"None": False, GIVEN: True}):
        return None
    draw.guessed_options[name] = None
    draw.note_guess(Guess.INVENTED)
    if "mask" in name:
        return Mask(shape)
    # A weight or a scale may have to be positive, and nothing minds if it is.
    return Floats(shape, low=0.0, zeros=False, constant=role == CONSTANT)


def _forms(examples: Shapes, shapes: Shapes) -> dict[str, tuple[int, ...] | None]:
    """The smallest first: autograd sums a gradient that is too large, but cannot spread one."""
    extents: dict[int, tuple[str, int]] = {}
    for name, shape in examples.items():
        for axis in reversed(range(len(shape))):
            if shape[axis] > 1 and len(shapes[name]) == len(shape):
                extents.setdefault(shape[axis], (f"{name}.shape[{axis}]", shapes[name][axis]))
    few = list(extents.values())[:4]
    forms: dict[str, tuple[int, ...] | None] = {"unknown": None}
    forms |= {label: (extent,) for label, extent in extents.values()}
    forms |= {f"{a} by {b}": (m, n) for (a, m), (b, n) in product(few, few)}
    return forms | {f"that of {name}": shape for name, shape in shapes.items()}
