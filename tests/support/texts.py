import csv
import random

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
