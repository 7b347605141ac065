"""`addmm(c, a, b, beta=beta, alpha=alpha)` as an ONNX graph, and an evaluator of such graphs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Real

from torch import Tensor


@dataclass(frozen=True)
class Node:
    op_type: str
    inputs: tuple[str, ...]
    output: str
    attributes: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]  # in the order of evaluation
    inputs: tuple[str, ...] = ("c", "a", "b")
    output: str = "y"


def addmm_to_onnx(beta: float = 1, alpha: float = 1) -> Graph:
    """In the operators of early ONNX: FC(X, W, B) is X @ W.T + B, and Scale multiplies."""
    beta, alpha = _attribute("beta", beta), _attribute("alpha", alpha)
    nodes = []
    names = {"a": "a", "c": "c"}
    for operand, scale in (("a", alpha), ("c", beta)):
        if scale != 1:
            names[operand] = f"scaled_{operand}"
            nodes.append(Node("Scale", (operand,), names[operand], {"scale": scale}))
    nodes.append(Node("Transpose", ("b",), "transposed_b"))
    nodes.append(Node("FC", (names["a"], "transposed_b", names["c"]), "y"))
    return Graph(tuple(nodes))


def addmm_to_gemm(beta: float = 1, alpha: float = 1) -> Graph:
    """In today's ONNX: one Gemm node."""
    attributes = {"alpha": _attribute("alpha", alpha), "beta": _attribute("beta", beta)}
    return Graph((Node("Gemm", ("a", "b", "c"), "y", attributes),))


def evaluate(graph: Graph, *inputs: Tensor) -> Tensor:
    """The graph's output for tensors in the order of `graph.inputs`."""
    if len(inputs) != len(graph.inputs):
        raise TypeError(f"the graph takes {', '.join(graph.inputs)}; got {len(inputs)} tensors")
    values = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        if node.op_type not in _KERNELS:
            raise ValueError(f"unknown node type {node.op_type!r}; known: {', '.join(_KERNELS)}")
        operands = (values[name] for name in node.inputs)
        values[node.output] = _KERNELS[node.op_type](*operands, **node.attributes)
    return values[graph.output]


def _attribute(name: str, coefficient: object) -> float:
    if not isinstance(coefficient, Real):
        raise TypeError(f"{name} becomes a float attribute and must be real, got {coefficient!r}")
    return float(coefficient)


def _scale(x: Tensor, scale: float) -> Tensor:
    # As in BLAS, a term with coefficient 0 is ignored even if it holds NaN.
    return (x if scale != 0 else x.nan_to_num()) * scale


_KERNELS: dict[str, Callable[..., Tensor]] = {
    "Scale": _scale,
    "Transpose": lambda x: x.T,
    "FC": lambda x, weight, bias: x @ weight.T + bias,
    "Gemm": lambda a, b, c, alpha, beta: _scale(a @ b, alpha) + _scale(c, beta),
}
