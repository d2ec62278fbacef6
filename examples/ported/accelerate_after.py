"""A classifier, trained in the manner of Accelerate's examples, on points that it makes up."""

import torch
import torch.nn.functional as F
from accelerate.utils import set_seed
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import DataLoader, TensorDataset

from looseknit.integrations.accelerate import Accelerator


def get_dataloaders(batch_size):
    generator = torch.Generator().manual_seed(0)
    points = torch.randn(1250, 8, generator=generator)
    labels = (points @ torch.randn(8, 4, generator=generator)).argmax(dim=-1)
    train_dataset = TensorDataset(points[:1000], labels[:1000])
    eval_dataset = TensorDataset(points[1000:], labels[1000:])
    train_dataloader = DataLoader(train_dataset, shuffle=True, batch_size=batch_size)
    eval_dataloader = DataLoader(eval_dataset, shuffle=False, batch_size=2 * batch_size)
    return train_dataloader, eval_dataloader


def training_function(config):
    accelerator = Accelerator()
    lr, num_epochs = config["lr"], config["num_epochs"]
    set_seed(config["seed"])
    train_dataloader, eval_dataloader = get_dataloaders(config["batch_size"])

    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
    optimizer = torch.optim.AdamW(params=model.parameters(), lr=lr / 25)
    lr_scheduler = OneCycleLR(
        optimizer, lr, epochs=num_epochs, steps_per_epoch=len(train_dataloader)
    )

    model, optimizer, train_dataloader, eval_dataloader, lr_scheduler = accelerator.prepare(
        model, optimizer, train_dataloader, eval_dataloader, lr_scheduler
    )

    with accelerator.distribute(model, optimizer, run="run", state={"lr": lr_scheduler}) as job:
        train_dataloader = job.loader(train_dataloader.dataset, config["batch_size"])
        for epoch in job.epochs(num_epochs):
            model.train()
            for inputs, labels in train_dataloader:
                loss = F.cross_entropy(model(inputs), labels)
                accelerator.backward(loss)
                optimizer.step()
                job.advance(lr_scheduler, lr_scheduler.scheduler.total_steps)
                optimizer.zero_grad()

            model.eval()
            total_loss = accurate = num_elems = 0
            for inputs, labels in eval_dataloader:
                with torch.no_grad():
                    logits = model(inputs)
                logits, references = accelerator.gather_for_metrics((logits, labels))
                total_loss += F.cross_entropy(logits, references, reduction="sum").item()
                accurate += (logits.argmax(dim=-1) == references).sum().item()
                num_elems += len(references)
            accelerator.print(
                f"epoch {epoch}: val loss {total_loss / num_elems:.4f}, "
                f"{accurate} of {num_elems} right, lr {lr_scheduler.get_last_lr()[0]:.6f}"
            )
    accelerator.end_training()


def main():
    training_function({"lr": 3e-2, "num_epochs": 8, "seed": 42, "batch_size": 20})


if __name__ == "__main__":
    main()
