"""Train a tiny GPT-2 in a plain loop with Accelerate.

    python accelerate_run.py [--fault]

--fault calls model.zero_grad() before each micro-batch. Unlike the prepared optimizer's zero_grad,
it takes no account of accumulation, so the first micro-batch of every step is wiped from the
gradients of all parameters.
"""

import argparse

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader, TensorDataset
from transformers import GPT2Config, GPT2LMHeadModel, get_linear_schedule_with_warmup

VOCAB = 64
LENGTH = 16
STEPS = 10


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fault", action="store_true", help="plant the fault")
    args = parser.parse_args()

    accelerator = Accelerator(gradient_accumulation_steps=2)
    set_seed(0)
    model = GPT2LMHeadModel(
        GPT2Config(
            vocab_size=VOCAB,
            n_positions=LENGTH,
            n_embd=32,
            n_layer=2,
            n_head=4,
            bos_token_id=0,
            eos_token_id=0,
            use_cache=False,
        )
    )
    # Packed blocks of one length: every micro-batch has the same number of tokens.
    dataset = TensorDataset(torch.randint(1, VOCAB, (STEPS * 2 * 4, LENGTH)))
    loader = DataLoader(dataset, batch_size=4, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scheduler = get_linear_schedule_with_warmup(optimizer, 2, STEPS)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

    model.train()
    step = 0
    for (ids,) in loader:
        with accelerator.accumulate(model):
            if args.fault:
                model.zero_grad()
            loss = model(input_ids=ids, labels=ids).loss
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                norm = accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            step += 1
            accelerator.print(f"step {step}: loss {loss.item():.4f}, grad norm {norm.item():.4f}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
