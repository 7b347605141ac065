"""Train a small recurrent language model with Lightning.

    python lightning_run.py [--fault]

--fault detaches the position embeddings before adding them to the token embeddings, which cuts
positions.weight off from the loss: it stays in the optimizer and never gets a gradient.
"""

import argparse
import tempfile

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

VOCAB = 64
LENGTH = 16
STEPS = 10


class LanguageModel(L.LightningModule):
    def __init__(self, width=32, fault=False):
        super().__init__()
        self.fault = fault
        self.tokens = nn.Embedding(VOCAB, width)
        self.positions = nn.Embedding(LENGTH, width)
        self.rnn = nn.GRU(width, width, batch_first=True)
        self.dropout = nn.Dropout(0.1)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCAB)

    def forward(self, ids):
        positions = self.positions(torch.arange(ids.size(1), device=ids.device))
        if self.fault:
            positions = positions.detach()
        x = self.tokens(ids) + positions
        hidden, _ = self.rnn(x)
        return self.head(self.norm(x + self.dropout(hidden)))

    def loss(self, batch):
        # Every batch has the same number of tokens, so the mean of the means is the token mean.
        (ids,) = batch
        return F.cross_entropy(self(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=3e-3, weight_decay=0.01)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=STEPS)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }


def make_loader(count, shuffle):
    dataset = TensorDataset(torch.randint(VOCAB, (count, LENGTH + 1)))
    return DataLoader(dataset, batch_size=4, shuffle=shuffle, num_workers=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fault", action="store_true", help="plant the fault")
    args = parser.parse_args()
    L.seed_everything(0, workers=True)

    model = LanguageModel(fault=args.fault)
    with tempfile.TemporaryDirectory() as root:
        trainer = L.Trainer(
            default_root_dir=root,
            accelerator="cpu",
            precision="bf16-mixed",
            max_epochs=2,
            accumulate_grad_batches=2,
            gradient_clip_val=0.5,
            logger=False,
            enable_progress_bar=False,
        )
        trainer.fit(model, make_loader(40, shuffle=True), make_loader(8, shuffle=False))
    metrics = ", ".join(f"{name} {value:.4f}" for name, value in trainer.callback_metrics.items())
    print(f"{trainer.global_step} steps: {metrics}")


if __name__ == "__main__":
    main()
