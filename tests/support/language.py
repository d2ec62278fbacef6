"""Text that a tiny language model can learn, and tiny models as if they were pretrained."""

import json
import random

import torch

TINY = ["--layers=1", "--width=32", "--context=32"]
RHYMES = ["the cat sat on the mat.", "a frog is in the bog.", "好 said the café."]

_SIZES = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
_ARCHITECTURES = {
    "gpt2": dict(n_embd=16, n_layer=1, n_head=2, n_positions=48),  # learned positions, tied
    "llama": dict(intermediate_size=16, max_position_embeddings=48, **_SIZES),
    "bloom": _SIZES,  # ignores position_ids
    "bert": dict(intermediate_size=16, **_SIZES),  # not causal
    "opt": dict(vocab_size=99, ffn_dim=16, **_SIZES),  # fewer than its tokenizer has
}


def rhymes(count, seed=0):
    return random.Random(seed).choices(RHYMES, k=count)


def sums(count, seed=0):
    chance = random.Random(seed)
    pairs = [(chance.randrange(30), chance.randrange(30)) for _ in range(count)]
    return [{"prompt": f"{a} and {b}:", "completion": f" {a + b}"} for a, b in pairs]


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def write_rhymes(path, count, seed=0):
    texts, is_plain = rhymes(count, seed), path.suffix == ".txt"
    return write(path, "\n".join(texts) if is_plain else json_lines({"text": t} for t in texts))


def write_sums(path, count, seed=0):
    return write(path, json_lines(sums(count, seed)))


def write_tiny_model(folder, kind):
    """Llama's tokenizer puts a mark before every text, as the real one does."""
    import tokenizers
    import transformers

    from looseknit.tasks.lm.corpus import Passage
    from looseknit.tasks.lm.vocabulary import END, learn_vocabulary

    tokenizer = tokenizers.Tokenizer.from_str(learn_vocabulary(map(Passage, rhymes(9)), 270))
    marks = dict(eos_token=END)
    if kind == "llama":
        tokenizer.add_special_tokens(["<s>"])
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))]
        )
        marks["bos_token"] = "<s>"
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **marks)
    wrapped.save_pretrained(folder)
    usual = dict(vocab_size=280, initializer_range=0.3, bos_token_id=0, eos_token_id=0)
    config = transformers.AutoConfig.for_model(kind, **usual | _ARCHITECTURES[kind])
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder
