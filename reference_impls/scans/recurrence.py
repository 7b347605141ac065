"""A first-order linear recurrence, solved in linear work and logarithmic depth without dividing."""

from typing import Any, TypeVar

from torch import Tensor
from torch.autograd import Function

from reference_impls.scans.unbounded import Unbounded

Numbers = TypeVar("Numbers", Tensor, Unbounded)


def solve_backwards(links: Tensor, terms: Tensor) -> Tensor:
    """r_k = terms_k + links_k r_{k+1} along the last axis, where `links` has one entry fewer."""
    return Recurrence.apply(links, terms)


class Recurrence(Function):
    @staticmethod
    def forward(ctx: Any, links: Tensor, terms: Tensor) -> Tensor:
        r = terms.clone()
        solve_backwards_(links.resolve_conj(), r)
        ctx.save_for_backward(links, r)
        return r

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        links, r = ctx.saved_tensors
        # The adjoint is the same recurrence, run the other way.
        s = solve_backwards(links.conj().flip(-1), g.flip(-1)).flip(-1)
        needs_links, needs_terms = ctx.needs_input_grad
        return s[..., :-1] * r[..., 1:].conj() if needs_links else None, s if needs_terms else None


def solve_backwards_(links: Numbers, r: Numbers) -> None:
    """In place: fold each odd term into the even one before it, solve those, fill in the odds."""
    if r.shape[-1] <= 1:
        return
    evens, odds = r[..., 0::2], r[..., 1::2]
    to_odd, to_even = links[..., 0::2], links[..., 1::2]
    inner = to_even.shape[-1]
    evens[..., : odds.shape[-1]].addcmul_(to_odd, odds)
    solve_backwards_(to_odd[..., :inner] * to_even, evens)
    odds[..., :inner].addcmul_(to_even, evens[..., 1:])
