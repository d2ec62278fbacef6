"""A LoRA fine-tune of a tiny Llama, in the manner of PEFT's examples, on made-up sequences."""

import torch
from peft import LoraConfig, TaskType, get_peft_model
from torch.utils.data import DataLoader
from transformers import (
    AutoModelForCausalLM,
    LlamaConfig,
    get_linear_schedule_with_warmup,
    set_seed,
)

import looseknit

output_dir = "adapter"
vocab_size, max_length = 16, 12
lr, num_epochs, batch_size = 2e-2, 4, 8
set_seed(42)


def make_dataset(size):
    """Each sequence counts upwards from a random token, in ones, twos or threes."""
    starts, strides = torch.randint(vocab_size, (size, 1)), torch.randint(1, 4, (size, 1))
    rows = (starts + strides * torch.arange(max_length)) % vocab_size
    return [{"input_ids": row, "labels": row} for row in rows]


train_dataloader = DataLoader(make_dataset(240), shuffle=True, batch_size=batch_size)
eval_dataloader = DataLoader(make_dataset(64), batch_size=64)

config = LlamaConfig(
    vocab_size=vocab_size,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=1,
    num_attention_heads=4,
    initializer_range=0.2,
)
model = AutoModelForCausalLM.from_config(config)
peft_config = LoraConfig(
    task_type=TaskType.CAUSAL_LM, r=8, lora_alpha=16, target_modules="all-linear"
)
model = get_peft_model(model, peft_config)
model.print_trainable_parameters()

optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
num_training_steps = len(train_dataloader) * num_epochs
lr_scheduler = get_linear_schedule_with_warmup(
    optimizer=optimizer, num_warmup_steps=10, num_training_steps=num_training_steps
)

with looseknit.distribute(model, optimizer, run="run", state={"lr": lr_scheduler}) as job:
    train_dataloader = job.loader(train_dataloader.dataset, batch_size)
    for epoch in job.epochs(num_epochs):
        model.train()
        total_loss = 0
        for batch in train_dataloader:
            loss = model(**batch).loss
            total_loss += loss.item()
            loss.backward()
            optimizer.step()
            job.advance(lr_scheduler, num_training_steps)
            optimizer.zero_grad()

        model.eval()
        with torch.no_grad():
            eval_losses = [model(**batch).loss.item() for batch in eval_dataloader]
        eval_loss = sum(eval_losses) / len(eval_losses)
        train_loss = total_loss / len(train_dataloader)
        rate = lr_scheduler.get_last_lr()[0]
        print(f"epoch {epoch}: train {train_loss:.4f}, val loss {eval_loss:.4f}, lr {rate:.6f}")

model.save_pretrained(output_dir)
