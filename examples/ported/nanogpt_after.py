"""A character GPT, trained in the manner of nanoGPT's train.py, on sums that it makes up."""

import math
import random
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import looseknit

out_dir = Path("out")
eval_interval, eval_iters, log_interval = 40, 4, 10
gradient_accumulation_steps, batch_size, block_size, n_embd = 2, 8, 16, 32
learning_rate, min_lr, weight_decay, grad_clip = 1e-2, 1e-3, 0.1, 1.0
warmup_iters, max_iters = 20, 160

out_dir.mkdir(exist_ok=True)
torch.manual_seed(1337)
rng = random.Random(0)
text = "".join(f"{a}+{b}={a + b}\n" for a, b in (rng.choices(range(5), k=2) for _ in range(5000)))
stoi = {ch: i for i, ch in enumerate(sorted(set(text)))}
ids = torch.tensor([stoi[ch] for ch in text])
splits = {"train": ids[: int(0.9 * len(ids))], "val": ids[int(0.9 * len(ids)) :]}


def get_batch(split):
    data = splits[split]
    ix = torch.randint(len(data) - block_size, (batch_size,))
    x = torch.stack([data[i : i + block_size] for i in ix])
    y = torch.stack([data[i + 1 : i + 1 + block_size] for i in ix])
    return x, y


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(len(stoi), n_embd), nn.Embedding(block_size, n_embd)
        self.block = nn.TransformerEncoderLayer(
            n_embd, 4, 64, 0.0, batch_first=True, norm_first=True
        )
        self.ln_f, self.lm_head = nn.LayerNorm(n_embd), nn.Linear(n_embd, len(stoi), bias=False)
        self.wte.weight = self.lm_head.weight
        nn.init.normal_(self.wpe.weight, std=0.1)

    def forward(self, idx, targets):
        mask = nn.Transformer.generate_square_subsequent_mask(block_size)
        x = self.block(self.wte(idx) + self.wpe(torch.arange(block_size)), mask, is_causal=True)
        logits = self.lm_head(self.ln_f(x))
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten())


model = GPT()
optim_groups = [
    {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": weight_decay},
    {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
]
optimizer = torch.optim.AdamW(optim_groups, lr=learning_rate, betas=(0.9, 0.95))


@torch.no_grad()
def estimate_loss():
    model.eval()
    out = {
        s: sum(model(*get_batch(s))[1].item() for _ in range(eval_iters)) / eval_iters
        for s in splits
    }
    model.train()
    return out


def get_lr(it):
    if it < warmup_iters:
        return learning_rate * (it + 1) / (warmup_iters + 1)
    decay_ratio = (it - warmup_iters) / (max_iters - warmup_iters)
    return min_lr + 0.5 * (1.0 + math.cos(math.pi * decay_ratio)) * (learning_rate - min_lr)


iter_num, best_val_loss = 0, 1e9
X, Y = get_batch("train")
with looseknit.distribute(model, optimizer, run="run", checkpoint_seconds=0.2) as job:
    for iter_num in job.steps(max_iters + 1):
        lr = get_lr(iter_num)
        for param_group in optimizer.param_groups:
            param_group["lr"] = lr
        if iter_num % eval_interval == 0:
            losses = estimate_loss()
            print(f"step {iter_num}: train {losses['train']:.4f}, val loss {losses['val']:.4f}")
            if losses["val"] < best_val_loss and job.is_leader:
                best_val_loss = losses["val"]
                checkpoint = {"model": model.state_dict(), "iter": iter_num, "loss": best_val_loss}
                torch.save(checkpoint, out_dir / "ckpt.pt")
        for _ in range(gradient_accumulation_steps):
            logits, loss = job.model(X, Y)
            X, Y = get_batch("train")
            (loss / gradient_accumulation_steps).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), grad_clip)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        if iter_num % log_interval == 0:
            print(f"iter {iter_num}: loss {loss.item():.4f}, lr {lr:.6f}")
        iter_num += 1
        if iter_num > max_iters:
            break
