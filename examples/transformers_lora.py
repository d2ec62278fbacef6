"""Fine-tune a language model with LoRA. Only the adapters cross the network. Needs peft.

looseknit launch --workers 2 examples/transformers_lora.py distilbert/distilgpt2 poems.txt adapter
"""

import sys
from pathlib import Path

import peft
import transformers

from looseknit.integrations.transformers import GossipTrainer

name, text_file, out = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
ids, length = tokenizer(Path(text_file).read_text(), verbose=False)["input_ids"], 32
pieces = [ids[first : first + length] for first in range(0, len(ids) - length, length)]
examples = [{"input_ids": piece, "labels": piece} for piece in pieces]
held_out = len(examples) // 10 + 1

lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, target_modules="all-linear")
model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(name), lora)
arguments = transformers.TrainingArguments(
    out, num_train_epochs=2, learning_rate=1e-3, per_device_train_batch_size=4, save_strategy="no"
)
trainer = GossipTrainer(
    model, arguments, train_dataset=examples[held_out:], eval_dataset=examples[:held_out]
)
before = trainer.evaluate()["eval_loss"]
trainer.train()
trainer.save_model()
if trainer.is_world_process_zero():
    print(f"held-out loss: {before:.3f} before, {trainer.evaluate()['eval_loss']:.3f} after")
