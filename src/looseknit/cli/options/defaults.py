"""The defaults that differ from command to command, as `--help` words them.

Clauses such as "0.03 for sgd; else 0.001" are read in order, and the first that fits holds.
"""

from typing import Any

from looseknit.tasks.defaults import FOR_A_PRETRAINED_IMAGE_MODEL, FOR_TASK, IN_A_FEDERATION

USUAL = "{usual}"
"""Stands for the default that the option's own settings give."""

_THE_TASKS_OWN = "that of `train TASK`"
_BY_MODEL_OR_DATA = {
    "image": dict(
        lr="0.03 for sgd; 0.00002 for a pretrained transformer; 0.00005 for a pretrained model; "
        "else 0.001"
    ),
    "text": dict(lr="0.03 for sgd; 0.256 over the width for --lora; else 0.0256 over the width"),
    "lm": dict(
        lr="0.03 for sgd; 0.0003 for --lora; 0.00005 for a pretrained model; "
        "else 0.5 over the width, or over 64 if that is more"
    ),
    "table": dict(
        lr="0.03 for sgd and linear; else 0.005",
        batch_size="32 to 256, by the number of rows",
        epochs="10 to 50, by the number of rows",
        weight_decay=f"by the number of rows for adamw; {USUAL}",
        no_decay="the biases and the linear part for adamw; else none",
    ),
    "tracks": dict(
        lr=f"0.03 for sgd; else {FOR_TASK['tracks']['lr']}",
        epochs="20 for attention; 5 for pooling and naive; else 1",
    ),
}
_OF_SEVERAL_TASKS = ("label", "text", "model", "vocab_size", "image_size", "augment", "white_level")
_OF_FM = dict(
    dim=f"0 for bcd; else {USUAL}",
    epochs="30 for sgd; else 100",
    lr="0.05 for sgd; 0.9 for bcd",
    l1="0.1 for sgd; 2 for bcd",
    l2="10 for lbfgs; else 0",
    v_lr="0.4 over the features in a row, from 0.005 to 0.1",
    v_l2="0.02 for logistic sgd; 0.075 for squared sgd; 15 for squared lbfgs; "
    "10 to 100, by the features in a row for logistic lbfgs",
    v_init="0.01",
    v_threshold="10 to 100, by the number of rows",
    min_count="1",
    keep_negatives="1",
    early_stopping="10 for lbfgs; 5 for bcd; else 2",
    checkpoint_epochs="every epoch that was not quick",
)
_OF_READING = ("label", "text", "ignore", "threshold", "columns", "min_agents")
_REMEMBERED = (
    *("workers", "checkpoint_seconds", "checkpoint_epochs", "timeout", "patience", "tensorboard"),
    *("device", "loader_workers", "threads", "memory", "cache", "max_delay"),
)


def defaults_of(command: tuple[str, ...]) -> dict[str, str]:
    """By the settings' names. For any other option, its own default is the true one."""
    match command:
        case ("train", "image"):
            pretrained = _in_words(FOR_A_PRETRAINED_IMAGE_MODEL)
            return {
                name: f"{value} for a pretrained model; else {USUAL}"
                for name, value in pretrained.items()
            } | _BY_MODEL_OR_DATA["image"]
        case ("train", "fm"):
            return _OF_FM
        case ("train", task):
            return _in_words(FOR_TASK[task]) | _BY_MODEL_OR_DATA[task]
        case ("fed", "simulate" | "serve" as mode):
            return _of_federation(mode)
        case ("evaluate",) | ("predict",) | ("fed", "join"):
            return dict.fromkeys(_OF_READING, "as in training")
        case ("resume",):
            return dict.fromkeys(_REMEMBERED, "as before") | dict(
                replica_size="1 for --workers; else as before",
                hosts="as before for --invite; else 1",
            )
    return {}


def _of_federation(mode: str) -> dict[str, str]:
    of_tasks = (FOR_A_PRETRAINED_IMAGE_MODEL, *FOR_TASK.values(), *_BY_MODEL_OR_DATA.values())
    names = {*_OF_SEVERAL_TASKS}.union(*of_tasks)
    return (
        dict.fromkeys(names, _THE_TASKS_OWN)
        | _in_words(IN_A_FEDERATION)
        | dict(
            batch_size=f"64 for a table under differential privacy; else {_THE_TASKS_OWN}",
            weight_decay=f"0 for a table with adamw under differential privacy; "
            f"else {_THE_TASKS_OWN}",
            no_decay=f"none for a table under differential privacy; else {_THE_TASKS_OWN}",
            secure="on, unless --aggregate needs plain updates" if mode == "serve" else "off",
        )
    )


def _in_words(values: dict[str, Any]) -> dict[str, str]:
    return {
        name: " ".join(value) if isinstance(value, list) else str(value).removesuffix(".0")
        for name, value in values.items()
    }
