"""Lightning, with gossip in place of DDP.

looseknit launch --workers 4 examples/lightning_digits.py
"""

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from looseknit.integrations.lightning import GossipStrategy


class Digits(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.005)


images, labels = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
train = Subset(digits, [n for n in range(len(digits)) if n % 5])
held_out = Subset(digits, range(0, len(digits), 5))

trainer = lightning.Trainer(max_epochs=8, strategy=GossipStrategy(), enable_progress_bar=False)
trainer.fit(Digits(), DataLoader(train, 16, shuffle=True), DataLoader(held_out, 128))
trainer.print(f"accuracy {trainer.callback_metrics['accuracy']:.3f}")
