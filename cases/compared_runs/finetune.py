"""Fine-tune a six-layer BERT for five steps to tell what a sentence is about.

No flag but --fault changes the mathematics of a step. For two ranks:

    GLOO_SOCKET_IFNAME=lo torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 \\
        finetune.py --parallel ddp
"""

import argparse
import contextlib
import math
from types import SimpleNamespace

import torch
import torch.distributed as dist
from faults import FAULTS
from torch import nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from transformers.activations import GELUActivation

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LENGTH = 16
BATCH = 8
STEPS = 5

SENTENCES = {
    "cooking": [
        "Let the dough rest under a damp towel.",
        "The soup needs more salt.",
        "She fried the onions until they were soft and brown.",
        "Whisk two eggs into the warm milk.",
        "We roasted carrots with honey, thyme and a little butter.",
        "The rice burned again.",
        "Slice the bread before it goes stale.",
        "A squeeze of lemon makes the sauce brighter.",
        "He baked a plum cake for the neighbours on Sunday.",
        "Drain the pasta, but keep a cup of the water.",
        "These peppers are very hot.",
        "The stew tastes better on the second day.",
        "Toast the nuts in a dry pan.",
        "My aunt puts ginger in nearly everything that she cooks.",
    ],
    "weather": [
        "Fog covered the valley until noon.",
        "It rained all night.",
        "A cold wind is blowing in from the north coast.",
        "The first snow fell early this year.",
        "Thunder rolled over the hills, and the sky turned green.",
        "Tomorrow will be dry and mild.",
        "Frost formed on the inside of the windows.",
        "The heat did not break until the end of August.",
        "Hail flattened the barley.",
        "Dark clouds are gathering in the west.",
        "The air is so humid that nothing on the line dries.",
        "Expect showers in the late afternoon.",
        "The storm moved out to sea before dawn.",
    ],
    "travel": [
        "Our train leaves from platform nine.",
        "I lost my passport.",
        "The ferry to the island takes about three hours.",
        "They booked a small room near the old harbour.",
        "Her suitcase went to Lisbon while she flew to Oslo.",
        "Change buses at the market square.",
        "The night flight was almost empty.",
        "We waited at the border for most of the morning.",
        "A return ticket costs less.",
        "He packed one shirt, a map and a pair of boots.",
        "The hotel will hold our bags until six.",
        "Which gate is it for Madrid?",
        "The road to the pass is narrow and slow.",
    ],
}


class LayerNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, eps):
        centred = x.float() - x.float().mean(-1, keepdim=True)
        rstd = torch.rsqrt(centred.square().mean(-1, keepdim=True) + eps)
        normed = centred * rstd
        ctx.save_for_backward(normed, rstd, weight)
        return (normed * weight + bias).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        normed, rstd, weight = ctx.saved_tensors
        wide = grad.float()
        scaled = wide * weight
        along = normed * (scaled * normed).mean(-1, keepdim=True)
        grad_x = rstd * (scaled - scaled.mean(-1, keepdim=True) - along)
        grad_weight = (wide * normed).flatten(0, -2).sum(0)
        return grad_x.to(grad.dtype), grad_weight, wide.flatten(0, -2).sum(0), None


class GeluFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        wide = x.float()
        return (0.5 * wide * (1 + torch.erf(wide / math.sqrt(2)))).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].float()
        cdf = 0.5 * (1 + torch.erf(x / math.sqrt(2)))
        pdf = torch.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
        return (grad * (cdf + x * pdf)).to(grad.dtype)


class KernelLayerNorm(nn.Module):
    def __init__(self, original):
        super().__init__()
        self.weight, self.bias, self.eps = original.weight, original.bias, original.eps

    def forward(self, x):
        return LayerNormFunction.apply(x, self.weight, self.bias, self.eps)


class KernelGelu(nn.Module):
    def forward(self, x):
        return GeluFunction.apply(x)


def use_kernels(model):
    for path, module in list(model.named_modules()):
        if isinstance(module, nn.LayerNorm):
            model.set_submodule(path, KernelLayerNorm(module))
        elif isinstance(module, GELUActivation):
            model.set_submodule(path, KernelGelu())


def load_data():
    """Return the tokens and labels of all the sentences, in one fixed shuffled order."""
    rows = [(text, label) for label, texts in enumerate(SENTENCES.values()) for text in texts]
    data = AutoTokenizer.from_pretrained(MODEL)(
        [text for text, _ in rows],
        padding="max_length",
        truncation=True,
        max_length=LENGTH,
        return_tensors="pt",
    )
    data["labels"] = torch.tensor([label for _, label in rows])
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(1))
    return {name: values[order] for name, values in data.items()}


def distribute(model, kind):
    if kind == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in model.bert.encoder.layer:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def make_optimizer(model):
    matrices = [p for p in model.parameters() if p.ndim > 1]
    vectors = [p for p in model.parameters() if p.ndim <= 1]
    groups = [
        {"params": matrices, "weight_decay": 0.1},
        {"params": vectors, "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=1e-4)


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--attention", choices=["eager", "sdpa"], default="eager")
    parser.add_argument("--kernels", action="store_true", help="custom LayerNorm and GELU")
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    parser.add_argument("--parts", type=int, default=1, help="micro-batches in a step, per rank")
    parser.add_argument("--parallel", choices=["ddp", "fsdp"], help="needs torchrun")
    parser.add_argument("--fault", choices=FAULTS, metavar="NAME", help="a fault of faults.py")
    return parser.parse_args()


def main():
    args = parse_args()
    rank, ranks = 0, 1
    if args.parallel:
        dist.init_process_group("gloo")
        rank, ranks = dist.get_rank(), dist.get_world_size()
    if args.parts < 1 or BATCH % (ranks * args.parts):
        raise SystemExit(f"cannot split a batch of {BATCH} into {ranks} x {args.parts} equal parts")
    size = BATCH // (ranks * args.parts)

    data = load_data()
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(
        MODEL,
        num_labels=len(SENTENCES),
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        classifier_dropout=0.0,
        attn_implementation=args.attention,
    ).train()
    if args.kernels:
        use_kernels(model)

    setup = SimpleNamespace(model=model, loss_scale=1 / args.parts, make_optimizer=make_optimizer)
    if args.fault:
        FAULTS[args.fault].apply(setup)

    wrapped = distribute(model, args.parallel) if args.parallel else model
    optimizer = setup.make_optimizer(model)
    forward = torch.compile(wrapped) if args.compile else wrapped

    for step in range(STEPS):
        total = torch.zeros(())
        for part in range(args.parts):
            start = step * BATCH + (rank * args.parts + part) * size
            batch = {name: values[start : start + size] for name, values in data.items()}
            defer = args.parallel == "ddp" and part < args.parts - 1
            with wrapped.no_sync() if defer else contextlib.nullcontext():
                with torch.autocast("cpu", torch.bfloat16, enabled=args.precision == "bfloat16"):
                    loss = forward(**batch).loss
                (loss * setup.loss_scale).backward()
            total += loss.detach() / args.parts
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

        if args.parallel:
            dist.all_reduce(total)
        if args.parallel == "fsdp":
            norm = norm.full_tensor()
        if rank == 0:
            print(f"step {step + 1}  loss {total / ranks:.7f}  gradient norm {norm:.7f}")

    if args.parallel:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
