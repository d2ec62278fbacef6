import csv
import random

import torch

WORDS = {"good": ["great", "fine", "好"], "bad": ["awful", "poor", "差"]}


def reviews(count, seed=0):
    """(label, text), where one word gives the label away."""
    chance, labels = random.Random(seed), list(WORDS) * (count // 2)
    fillers = (" ".join(chance.choices(["the", "film", "was, oh", "电影"], k=3)) for _ in labels)
    return [
        (x, f"{chance.choice(WORDS[x])} {rest}") for x, rest in zip(labels, fillers, strict=True)
    ]


def write_reviews(path, count, seed=0):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("label", "text"), *reviews(count, seed)])
    return path


def write_tiny_bert(folder):
    """As if it were pretrained."""
    import transformers

    from looseknit.tasks.text.vocabulary import build_vocabulary

    tokens = build_vocabulary(dict(map(reversed, reviews(99))), 99)
    sizes = dict(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(tokens), **sizes)
    model = transformers.BertModel(config)
    attention = model.encoder.layer[0].attention
    for layer in (attention.self.value, attention.output.dense, model.pooler.dense):
        torch.nn.init.eye_(layer.weight)  # so that the words reach the head from the first step
    model.save_pretrained(folder)
    transformers.BertTokenizer({token: n for n, token in enumerate(tokens)}).save_pretrained(folder)
    return folder
