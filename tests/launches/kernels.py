"""Triton kernels with a backward, each with a switch for its faults."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

CONFIGS = [triton.Config({"BLOCK": block}) for block in (16, 32, 64)]


@triton.jit
def gate_forward(X, W, Y, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * width + columns, columns < width
    x = tl.load(X + at, inside).to(tl.float32)
    tl.store(Y + at, libdevice.erf(x) * tl.load(W + columns, inside), inside)


@triton.autotune(CONFIGS, key=["width"], reset_to_zero=["DW"])
@triton.jit
def gate_backward(G, X, W, DX, DW, width, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK > 16 or FAULT != "no small blocks")
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * width + columns, columns < width
    g, x = tl.load(G + at, inside).to(tl.float32), tl.load(X + at, inside).to(tl.float32)
    w = tl.load(W + columns, inside | (FAULT == "load"))  # load
    dx = g * w * 1.1283791670955126 * tl.exp(-x * x)
    if FAULT == "first config" and BLOCK == 16 or FAULT == "last config" and BLOCK == 64:
        dx = -dx
    if FAULT == "second block of the last config" and BLOCK == 64:
        dx = tl.where(columns < BLOCK, dx, 0)
    if FAULT == "assembly":
        text: tl.constexpr = "prmt.b32 $0, $1, 0, 0;"
        dx = tl.inline_asm_elementwise(text, "=r,r", [dx], tl.float32, True, 1)  # assembly
    tl.store(DX + at, dx, inside & (columns < (40 if FAULT == "unwritten" else width)))  # store
    if FAULT == "race":
        tl.store(DW + columns, tl.load(DW + columns, inside) + g * libdevice.erf(x), inside)  # race
    else:
        tl.atomic_add(DW + columns, g * libdevice.erf(x), inside)


def gate(fault=""):
    """Return `erf(x) * w`, whose backward is autotuned."""

    class Gate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            rows, width = x.shape
            ctx.save_for_backward(x := x.contiguous(), w := w.contiguous())
            y = torch.empty_like(x)
            gate_forward[(rows,)](x, w, y, width, triton.next_power_of_2(width))
            return y

        @staticmethod
        def backward(ctx, grad):
            x, w = ctx.saved_tensors
            rows, width = x.shape
            dx, dw = torch.empty_like(x), w.new_zeros(width, dtype=torch.float32)
            launch = gate_backward[lambda meta: (rows, triton.cdiv(width, meta["BLOCK"]))]
            launch(grad.contiguous(), x, w, dx, dw, width, fault)
            return dx, dw.to(w.dtype)

    return Gate.apply


def eager_gate(x, w):
    return x.erf() * w


@triton.jit
def centre_rows(X, Y, width, HAS_OTHER: tl.constexpr, BLOCK: tl.constexpr):
    at, inside = tl.program_id(0) * width + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < width
    x = tl.load(X + at, inside, 0 if HAS_OTHER else None)  # masked
    tl.store(Y + at, x - tl.sum(x.to(tl.float32)) / width, inside)


def centre(has_other):
    """Return `x` less the mean of its rows, which is its own transpose."""

    def launch(x):
        y, width = torch.empty_like(x := x.contiguous()), x.shape[1]
        centre_rows[(len(x),)](x, y, width, has_other, triton.next_power_of_2(width))
        return y

    class Centre(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: launch(x))

    return Centre.apply


@triton.jit
def tiled_product(A, B, C, M, N, K, am, ak, bk, bn, FAULT: tl.constexpr, TILE: tl.constexpr):
    rows = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    columns = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, K, TILE):
        inner = start + tl.arange(0, TILE)
        a = tl.load(A + rows * am + inner[None, :] * ak, (rows < M) & (inner[None, :] < K), 0)
        b = tl.load(B + inner[:, None] * bk + columns * bn, (inner[:, None] < K) & (columns < N), 0)
        total = tl.dot(a, b, None if FAULT == "last tile" else total)
    if FAULT == "scale":
        total *= 1.01
    if FAULT == "far tile" and tl.program_id(0) > 0 and tl.program_id(1) > 0:
        total = -total
    tl.store(C + rows * N + columns, total.to(C.dtype.element_ty), (rows < M) & (columns < N))


def product(fault="", dtype=torch.bfloat16):
    """Return a matrix product that takes one dtype alone. A fault is in the gradient of `b`."""

    def launch(a, b, fault=""):
        assert a.dtype == b.dtype == dtype and a.shape[1] == len(b)
        (m, k), n = a.shape, b.shape[1]
        c, grid = a.new_empty(m, n), (triton.cdiv(m, 32), triton.cdiv(n, 32))
        tiled_product[grid](a, b, c, m, n, k, *a.stride(), *b.stride(), fault, 32)
        return c

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return launch(a, b)

        @staticmethod
        def backward(ctx, grad):
            a, b = ctx.saved_tensors
            return launch(grad, b.T), launch(a.T, grad, fault)

    return Product.apply


@triton.jit
def double_blocks(X, Y):
    at = tl.program_id(0) * 16 + tl.arange(0, 16)
    tl.store(Y + at, 2 * tl.load(X + at))
