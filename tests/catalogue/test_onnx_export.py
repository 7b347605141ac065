import onnx
import pytest
import torch
from onnx import helper
from onnx.reference import ReferenceEvaluator

from reference_impls.blas import addmm
from reference_impls.onnx_export import Graph, Node, addmm_to_gemm, addmm_to_onnx, evaluate

coefficients = pytest.mark.parametrize(
    ("beta", "alpha"), [(1, 1), (2, 1), (1, -0.5), (0.25, 3), (0, 2), (2, 0)]
)
c_shapes = pytest.mark.parametrize("c_shape", [(2, 4), (4,), (2, 1), ()])
exports = pytest.mark.parametrize("export", [addmm_to_onnx, addmm_to_gemm])


def operands(c_shape):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in (c_shape, (2, 3), (3, 4))]


@pytest.mark.parametrize(
    ("beta", "alpha", "scales"),
    [(1, 1, []), (2, 1, [("c", 2)]), (1, 3, [("a", 3)]), (2, 3, [("a", 3), ("c", 2)])],
)
def test_only_coefficients_other_than_one_get_a_node(beta, alpha, scales):
    *scaling, transpose, last = addmm_to_onnx(beta, alpha).nodes
    assert [(node.op_type, *node.inputs, node.attributes["scale"]) for node in scaling] == [
        ("Scale", *each) for each in scales
    ]
    assert (transpose.op_type, transpose.inputs, last.op_type) == ("Transpose", ("b",), "FC")


@exports
@coefficients
@c_shapes
def test_evaluating_the_graph_gives_addmm(export, beta, alpha, c_shape):
    inputs = operands(c_shape)
    expected = addmm(*inputs, beta=beta, alpha=alpha)
    torch.testing.assert_close(evaluate(export(beta, alpha), *inputs), expected)


@exports
def test_each_coefficient_goes_to_its_own_term(export):
    c, a, b = torch.tensor([[[1.0]], [[2.0]], [[3.0]]])
    assert evaluate(export(beta=2), c, a, b).item() == 8
    assert evaluate(export(beta=0), c * torch.nan, a, b).item() == 6


@coefficients
@c_shapes
def test_the_onnx_package_accepts_the_gemm_form_and_computes_addmm(beta, alpha, c_shape):
    graph, inputs = addmm_to_gemm(beta, alpha), operands(c_shape)
    feeds = {name: tensor.numpy() for name, tensor in zip(graph.inputs, inputs, strict=True)}
    (node,) = graph.nodes

    def described(name, shape):
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

    model = helper.make_model(
        helper.make_graph(
            [helper.make_node(node.op_type, node.inputs, [node.output], **node.attributes)],
            "addmm",
            [described(name, array.shape) for name, array in feeds.items()],
            [described(graph.output, (2, 4))],
        )
    )
    onnx.checker.check_model(model, full_check=True)
    (got,) = ReferenceEvaluator(model).run(None, feeds)
    torch.testing.assert_close(torch.from_numpy(got), addmm(*inputs, beta=beta, alpha=alpha))


def test_bad_input_is_named():
    with pytest.raises(TypeError, match="alpha becomes a float attribute and must be real"):
        addmm_to_onnx(alpha=1j)
    with pytest.raises(TypeError, match="takes c, a, b; got 1 tensors"):
        evaluate(addmm_to_onnx(), torch.ones(1))
    with pytest.raises(ValueError, match="unknown node type 'Relu'"):
        evaluate(Graph((Node("Relu", ("c",), "y"),)), *operands(()))
