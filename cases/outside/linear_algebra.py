"""Solves, decompositions and covariance kernels."""

import torch

from cases.outside.calls import Call, collector

CALLS: list[Call] = []
call = collector(CALLS)


class DenseKernel(torch.nn.Module):
    """A gpytorch kernel is lazy: nothing is computed until its matrix is asked for."""

    def __init__(self, kernel):
        super().__init__()
        self.kernel = kernel

    def forward(self, x1, x2):
        return self.kernel(x1, x2).to_dense()


@call("linear_operator.solve", "linear-operator", is_handwritten=True)
def linear_operator_solve():
    import linear_operator

    a = torch.randn(8, 8)
    return (
        linear_operator.solve,
        (a @ a.T + torch.eye(8)).requires_grad_(),
        torch.randn(8, 3, requires_grad=True),
    )


@call("linear_operator.inv_quad", "linear-operator", is_handwritten=True)
def linear_operator_inv_quad():
    import linear_operator

    a = torch.randn(8, 8)
    return (
        linear_operator.inv_quad,
        (a @ a.T + torch.eye(8)).requires_grad_(),
        torch.randn(8, 3, requires_grad=True),
    )


@call("linear_operator.inv_quad_logdet", "linear-operator", logdet=True)
def linear_operator_inv_quad_logdet():
    import linear_operator

    a = torch.randn(8, 8)
    return (
        linear_operator.inv_quad_logdet,
        (a @ a.T + torch.eye(8)).requires_grad_(),
        torch.randn(8, 3, requires_grad=True),
    )


@call("linear_operator.pivoted_cholesky", "linear-operator", is_handwritten=True, rank=3)
def linear_operator_pivoted_cholesky():
    import linear_operator

    a = torch.randn(8, 8)
    return linear_operator.pivoted_cholesky, (a @ a.T + torch.eye(8)).requires_grad_()


@call("linear_operator.sqrt_inv_matmul", "linear-operator", is_handwritten=True)
def linear_operator_sqrt_inv_matmul():
    import linear_operator

    a = torch.randn(6, 6)
    return (
        linear_operator.sqrt_inv_matmul,
        (a @ a.T + torch.eye(6)).requires_grad_(),
        torch.randn(6, 2, requires_grad=True),
    )


@call("linear_operator.dsmm", "linear-operator", is_handwritten=True)
def linear_operator_dsmm():
    import linear_operator

    sparse = (torch.randn(10, 12) * (torch.rand(10, 12) < 0.3)).to_sparse()
    return linear_operator.dsmm, sparse, torch.randn(12, 8, requires_grad=True)


@call("linear_operator.ToeplitzLinearOperator", "linear-operator", is_handwritten=True)
def linear_operator_toeplitz_linear_operator():
    from linear_operator.operators import ToeplitzLinearOperator

    def matmul(column, rhs):
        return ToeplitzLinearOperator(column) @ rhs

    return matmul, torch.randn(16, requires_grad=True), torch.randn(16, 4, requires_grad=True)


@call("linear_operator.KroneckerProductLinearOperator", "linear-operator", is_handwritten=True)
def linear_operator_kronecker_product_linear_operator():
    from linear_operator.operators import KroneckerProductLinearOperator

    def matmul(a, b, rhs):
        return KroneckerProductLinearOperator(a, b) @ rhs

    return (
        matmul,
        torch.randn(3, 3, requires_grad=True),
        torch.randn(4, 4, requires_grad=True),
        torch.randn(12, 5, requires_grad=True),
    )


@call("gpytorch.RBFKernel", "gpytorch", is_handwritten=True)
def gpytorch_rbf_kernel():
    from gpytorch.kernels import RBFKernel

    # The custom backward serves fixed inputs, where only the lengthscale is trained.
    return DenseKernel(RBFKernel()), torch.randn(12, 3), torch.randn(10, 3)


@call("gpytorch.MaternKernel", "gpytorch", is_handwritten=True)
def gpytorch_matern_kernel():
    from gpytorch.kernels import MaternKernel

    return DenseKernel(MaternKernel(nu=2.5)), torch.randn(12, 3), torch.randn(10, 3)


@call("gpytorch.MultivariateNormal.log_prob", "gpytorch")
def gpytorch_log_prob():
    from gpytorch.distributions import MultivariateNormal

    def log_prob(mean, covariance, value):
        return MultivariateNormal(mean, covariance).log_prob(value)

    a = torch.randn(8, 8)
    return (
        log_prob,
        torch.randn(8, requires_grad=True),
        (a @ a.T + torch.eye(8)).requires_grad_(),
        torch.randn(8),
    )
