"""Runs of `language_loop.py` on shaped links, and the tokens that they train on."""

import gzip
import json
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from gpt import VOCABULARY
from safetensors.torch import save_file
from together import run_workers
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

FAST = 10_000.0  # Mbit/s
SPLITS = ("train", "valid", "test")


def tokenize(data: Path, out: Path, pretrained: str | None = None) -> Path:
    """With the named model's vocabulary, or else one that is learned from the training text."""
    if out.exists():
        return out
    lines = {}
    for split in SPLITS:
        with gzip.open(next(data.glob(f"*.{split}.txt.gz")), "rt", encoding="utf-8") as file:
            lines[split] = list(file)
    if pretrained:
        tokenizer = Tokenizer.from_pretrained(pretrained)
    else:
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = bytes_ = pre_tokenizers.ByteLevel(add_prefix_space=False)
        trainer = trainers.BpeTrainer(
            vocab_size=VOCABULARY, initial_alphabet=bytes_.alphabet(), show_progress=False
        )
        tokenizer.train_from_iterator(lines["train"], trainer)
    ids = {s: [i for line in tokenizer.encode_batch(lines[s]) for i in line.ids] for s in SPLITS}
    save_file({split: torch.tensor(ids[split], dtype=torch.int32) for split in SPLITS}, out)
    return out


@dataclass(frozen=True)
class Setup:
    """A model with its optimizer and workers. Results are kept, so a stopped benchmark goes on."""

    tokens: Path
    options: tuple[str, ...] = ()
    workers: int = 4
    steps: int = 500
    """DDP's."""
    delay_ms: int = 0
    hub: bool = False

    def run(self, method: str, steps: int, mbit: float = FAST, seed: int = 0) -> dict:
        """`method` may be followed by options of its own."""
        words = [*method.split(), *self.options, f"--steps={steps}", f"--seed={seed}"]
        way = f" {self.delay_ms} ms" * bool(self.delay_ms) + " hub" * self.hub
        key, log = (
            f"{' '.join(words)} x{self.workers} {mbit:g}{way}",
            self.tokens.with_name("runs.jsonl"),
        )
        known = dict(map(json.loads, log.read_text().splitlines())) if log.exists() else {}
        if key not in known:
            script = [str(Path(__file__).with_name("language_loop.py")), str(self.tokens), *words]
            known[key] = run_workers(script, self.workers, mbit, self.delay_ms, self.hub)
            known[key]["steps"] = steps
            print(key, json.dumps(known[key]), file=sys.stderr, flush=True)
            with log.open("a") as file:
                print(json.dumps([key, known[key]]), file=file)
        return known[key]

    def rate(self, bits: float) -> float:
        """The Mbit/s that allow so many bits for each weight in a step that sends nothing."""
        floor = self.run("floor", self.steps // 10 + 5)
        return float(f"{bits * floor['weights'] / floor['step_ms'] / 1000:.2g}")
