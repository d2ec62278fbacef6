"""A plain PyTorch loop on several workers: looseknit launch --workers 4 examples/own_loop.py"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import Subset, TensorDataset

import looseknit

images, labels = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
train, test = Subset(digits, range(1500)), Subset(digits, range(1500, len(digits)))

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.AdamW(model.parameters())

with looseknit.distribute(model, optimizer) as job:
    loader = job.loader(train, batch_size=16)
    for epoch in job.epochs(10):
        for x, y in loader:
            optimizer.param_groups[0]["lr"] = 0.02 * (1 - job.progress)
            optimizer.zero_grad()
            nn.functional.cross_entropy(job.model(x), y).backward()
            optimizer.step()

        with job.averaged(), torch.no_grad():
            batches = job.loader(test, batch_size=256, shuffle=False)
            right = job.sum(sum((model(x).argmax(1) == y).sum() for x, y in batches))
        if job.is_leader:
            print(f"epoch {epoch + 1}: accuracy {right / len(test):.3f}")
