import pytest
import torch

from conformance.execution.graph import function_calls


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x


class Inherited(Doubled):
    pass


class SetUpApart(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return 2 * x

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass


@pytest.mark.parametrize("function", [Doubled, Inherited, SetUpApart])
def test_a_call_is_seen_through_an_alias_that_was_bound_earlier(function):
    alias, x = function.apply, torch.ones(3, requires_grad=True)
    before = dict(vars(function))
    with function_calls() as calls:
        assert torch.equal(alias(x + 1), 4 * x)
        with torch.no_grad():
            alias(x)
    alias(x)
    (call,) = calls
    assert call.function is function and call.sources[0] is x
    assert torch.equal(*call.arguments, x + 1)
    assert vars(function) == before
