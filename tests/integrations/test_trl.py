import os

import transformers
from support.texts import write_tiny_bert
from support.workers import run_workers

TEXTS = [" ".join(["the film was great"] * (1 + n % 3)) for n in range(16)]


def fine_tune(rank, folder):
    os.environ["CI"] = "1"  # or TRL would report its use to Hugging Face
    from datasets import Dataset
    from trl import SFTConfig

    from looseknit.integrations.trl import GossipSFTTrainer

    arguments = SFTConfig(
        str(folder / "out"),
        **dict(use_cpu=True, bf16=False, learning_rate=0.03, num_train_epochs=2, logging_steps=4),
        **dict(per_device_train_batch_size=2, save_steps=4, disable_tqdm=True),
    )
    data = Dataset.from_dict({"text": TEXTS})
    trainer = GossipSFTTrainer(str(folder / "gpt"), arguments, train_dataset=data)
    trainer.train()
    tokens = sum(map(len, trainer.train_dataset["input_ids"]))
    return trainer.state.log_history[:2], tokens, trainer.model.lm_head.weight.tolist()


def test_sft_learns_and_counts_the_tokens_of_all_workers(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(write_tiny_bert(tmp_path / "bert"))
    tokenizer.eos_token = tokenizer.sep_token
    tokenizer.save_pretrained(tmp_path / "gpt")
    sizes = dict(vocab_size=len(tokenizer), n_embd=16, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).save_pretrained(tmp_path / "gpt")
    (logs, tokens, weights), other = run_workers(2, fine_tune, tmp_path)
    assert weights == other[2]
    assert logs[1]["loss"] < logs[0]["loss"]
    assert [entry["num_tokens"] for entry in logs] == [tokens, 2 * tokens]
