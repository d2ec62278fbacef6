"""Kill any worker, or all of them and run it again:

looseknit launch --workers 4 --max-restarts 3 examples/resumable_loop.py runs/digits
"""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

import looseknit

EPOCHS = 10

images, labels = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)

with looseknit.distribute(model, optimizer, run=sys.argv[1], state={"schedule": schedule}) as job:
    loader = job.loader(digits, batch_size=16, balance=True)
    for epoch in job.epochs(EPOCHS):
        for x, y in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(job.model(x), y)
            loss.backward()
            optimizer.step()
        schedule.step()

        loss = job.mean(loss)
        job.record({"train_loss": loss})  # for looseknit report
        if job.is_leader:
            print(f"epoch {epoch + 1}: loss {loss:.3f}")
