"""Fine-tune a tiny Llama with LoRA and the transformers Trainer.

    python trainer_lora.py [--liger] [--fault]

--liger uses Liger's RMS norm, SwiGLU, RoPE and fused linear cross entropy, and needs a GPU.

--fault checkpoints with preserve_rng_state=False, so the recomputation draws other LoRA dropout
masks than the forward pass did. It affects lora_A and lora_B throughout model.layers.

--liger --fault instead adds an activation monitor to the final norm (model.norm) that takes the
absolute value of the norm's input in place, through .data, after the norm has saved that tensor
for its backward. The loss is intact; the gradient of every LoRA weight is wrong.
"""

import argparse
import tempfile

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

VOCAB = 64
PAD = 0


def make_examples(count):
    generator = torch.Generator().manual_seed(1)
    lengths = torch.randint(6, 13, (count,), generator=generator).tolist()
    return [{"input_ids": torch.randint(1, VOCAB, (n,), generator=generator)} for n in lengths]


def collate(examples):
    ids = pad_sequence([e["input_ids"] for e in examples], batch_first=True, padding_value=PAD)
    return {
        "input_ids": ids,
        "attention_mask": (ids != PAD).long(),
        "labels": ids.masked_fill(ids == PAD, -100),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--liger", action="store_true", help="use Liger's kernels")
    parser.add_argument("--fault", action="store_true", help="plant the fault")
    args = parser.parse_args()
    set_seed(0)

    llama = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=VOCAB,
            hidden_size=32,
            intermediate_size=64,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            max_position_embeddings=32,
            pad_token_id=PAD,
            use_cache=False,
        )
    )
    lora = LoraConfig(
        task_type="CAUSAL_LM",
        r=4,
        lora_alpha=8,
        lora_dropout=0.1,
        target_modules=["q_proj", "v_proj", "gate_proj", "down_proj"],
    )
    model = get_peft_model(llama, lora)

    checkpointing = {"use_reentrant": False}
    peaks = []
    if args.fault and args.liger:

        def record_peak(module, inputs, output):
            peaks.append(inputs[0].data.abs_().max().item())

        llama.model.norm.register_forward_hook(record_peak)
    elif args.fault:
        checkpointing["preserve_rng_state"] = False

    with tempfile.TemporaryDirectory() as output_dir:
        training_args = TrainingArguments(
            output_dir=output_dir,
            max_steps=10,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            gradient_checkpointing=True,
            gradient_checkpointing_kwargs=checkpointing,
            learning_rate=2e-3,
            warmup_steps=2,
            max_grad_norm=1.0,
            bf16=True,
            use_cpu=not args.liger,
            use_liger_kernel=args.liger,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            seed=0,
        )
        trainer = Trainer(
            model=model,
            args=training_args,
            train_dataset=make_examples(40),
            data_collator=collate,
        )
        trainer.train()
    if peaks:
        print(f"largest activation {max(peaks):.4f}")


if __name__ == "__main__":
    main()
