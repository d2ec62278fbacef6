"""What `--help` gives as an option's default is what a run uses when the option is left out."""

import functools
import inspect
import io
import re
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import pytest
from rich.console import Console, ConsoleDimensions
from support.federation import TASK, write_rows
from support.language import write_rhymes, write_tiny_model
from support.pictures import colour_folders
from support.sparse import clicks, command, write_libsvm
from support.tables import write_patients
from support.texts import write_reviews, write_tiny_bert
from support.tracks import write_tracks

from looseknit.cli import resume
from looseknit.federated.federation import Federation
from looseknit.fm.recipe import Recipe
from looseknit.strategies.registry import STRATEGIES, create_strategy
from looseknit.training import train
from looseknit.training.stepper import Stepper, create_schedule

DATA = {
    "image": lambda: colour_folders(Path("pictures"), 2),
    "text": lambda: write_reviews(Path("reviews.csv"), 12),
    "lm": lambda: write_rhymes(Path("rhymes.txt"), 600),
    "table": lambda: write_patients(Path("patients.csv"), 60),
    "tracks": lambda: write_tracks(Path("tracks.csv")),
    TASK: lambda: write_rows(Path("rows.txt"), 20, seed=0),
}


@functools.cache
def printed_defaults(*words):
    wide = mock.patch.object(Console, "size", ConsoleDimensions(600, 50))  # also of earlier ones
    with wide, redirect_stdout(io.StringIO()) as out:
        command(*words, "--help")
    found = re.findall(r"^│[ *]+--([\w-]+).*\[default: (.*)\]", out.getvalue(), re.MULTILINE)
    assert "Default" not in out.getvalue()
    return {name.replace("-", "_"): default for name, default in found}


def read_help(words, facts):
    """As a user would: the first clause that fits. `facts` are such as "sgd" and "--lora"."""
    chosen = {}
    for name, default in printed_defaults(*words).items():
        for clause in reversed(default.split("; ")):
            value, _, cases = clause.removeprefix("else ").partition(" for ")
            if not cases or facts & set(re.split(", | and ", cases)):
                chosen[name] = value
    return chosen


def assert_true(printed, used, given, width=None):
    """Of every value in `used` that the user left out."""
    used = {name: value for name, value in used.items() if value is not None}
    for name in used.keys() - {word[2:].split("=")[0].replace("-", "_") for word in given}:
        said, value = printed[name], used[name]
        if found := re.match(r"([\d.]+) over the width", said):
            assert value == pytest.approx(float(found[1]) / width), name
        elif found := re.fullmatch(r"(\d+) to (\d+), by .*", said):
            assert int(found[1]) <= value <= int(found[2]), name
        elif re.fullmatch(r"[\d.]+", said):
            assert value == pytest.approx(float(said)), name
        elif not said.startswith(("by the ", "the biases")):
            assert said == (" ".join(value) if isinstance(value, list) else value), name


class Seen(Exception):
    pass


def arguments_of(monkeypatch, owner, name, *arguments):
    """Runs the command until it calls that."""
    signature = inspect.signature(getattr(owner, name))

    def stop(*given, **options):
        raise Seen(signature.bind(*given, **options).arguments)

    monkeypatch.setattr(owner, name, stop)
    with pytest.raises(Seen) as seen:
        command(*arguments, "--out=run")
    return seen.value.args[0]


def in_effect(stepper, settings):
    """The settings, and for those that are still None what the optimizer and schedule took."""
    group, schedule = stepper.optimizer.param_groups[0], create_schedule(settings, workers=1)
    taken = ("weight_decay", "momentum", "momentum_decay", "update_decay")
    return (
        settings.model_dump()
        | {name: group.get(name) for name in taken}
        | dict(lr=schedule.peak, warmup_share=schedule.warmup_epochs / schedule.epochs)
        | dict(decay=schedule.decay, power=schedule.power, end_lr=schedule.end)
        | dict(accumulate=settings.step_size // settings.batch_size)
    )


def write_tiny_vit(folder):
    import transformers

    sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    config = transformers.ViTConfig(image_size=8, patch_size=4, **sizes)
    transformers.ViTModel(config).save_pretrained(folder)
    size = '{"size": 8, "image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5]}'
    (folder / "preprocessor_config.json").write_text(size)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def prepare(task, given):
    """Returns the data, and the model's width."""
    if "--model=bert" in given:
        write_tiny_bert(Path("bert"))
    if "--model=gpt2" in given:
        write_tiny_model(Path("gpt2"), "gpt2")
    if "--model=vit" in given:
        write_tiny_vit(Path("vit"))
    return DATA[task](), 32 if task == "text" else 128


RUNS = [
    ("image", "", {"sgd"}),
    ("image", "--optimizer=adamw", {"adamw"}),
    ("image", "--model=vit", {"adamw", "a pretrained model", "a pretrained transformer"}),
    ("text", "--model=bert", {"adamw"}),
    ("lm", "", {"adamw"}),
    ("table", "", {"adamw"}),
    ("tracks", "", {"adamw", "attention"}),
    (TASK, "", {"sgd"}),
]
VARIATIONS = [
    ("text", "--model=bert --lora=2", {"adamw", "--lora"}),
    ("text", "--model=bert --optimizer=sgd", {"sgd"}),
    ("lm", "--model=gpt2", {"adamw", "a pretrained model"}),
    ("lm", "--model=gpt2 --lora=2", {"adamw", "a pretrained model", "--lora"}),
    ("table", "--model=linear", {"adamw", "linear"}),
    ("table", "--optimizer=momentum-rmsprop", {"momentum-rmsprop"}),
    ("tracks", "--model=naive --optimizer=sgd", {"sgd", "naive"}),
    (TASK, "--optimizer=adam-weight-decay", set()),
]


def train_help(task, facts):
    return read_help(("train", task) if task != TASK else ("train",), facts)


def named(value):
    return Path(value).name if isinstance(value, str) else ""


@pytest.mark.parametrize(("task", "given", "facts"), RUNS + VARIATIONS, ids=named)
def test_train(task, given, facts, monkeypatch):
    data, width = prepare(task, given := given.split())
    seen = arguments_of(monkeypatch, train, "Stepper", "train", task, data, *given)
    used = in_effect(Stepper(**seen), seen["settings"])
    assert_true(train_help(task, facts), used, given, width)


@pytest.mark.parametrize(("task", "given", "facts"), RUNS, ids=named)
def test_a_federation(task, given, facts, monkeypatch):
    data, width = prepare(task, given := given.split())
    words = ("fed", "simulate", task, data, "--clients=2", *given)
    learner = arguments_of(monkeypatch, Federation, "__init__", *words)["learner"]
    settings = learner._settings(learner.plan.step.lr)
    used = in_effect(Stepper(learner.model, settings, learner._device), settings)
    used |= dict(epochs=None, decay=None, secure="on" if learner.plan.secure else "off")
    used |= learner.plan.rounds.model_dump() | dict(eval_batch_size=learner.task.scoring_batch_size)
    of_train, printed = train_help(task, facts), read_help(words[:2], facts | {task})
    for name in (name for name, said in printed.items() if said == "that of train TASK"):
        printed[name] = of_train.get(name)
    assert_true(printed, used, given, width)


def test_a_server_trains_as_a_simulation_does_but_securely():
    served, simulated = printed_defaults("fed", "serve"), printed_defaults("fed", "simulate")
    shared = served.keys() & simulated.keys()
    assert {name for name in shared if served[name] != simulated[name]} == {"secure"}


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_strategy(name):
    used = asdict(create_strategy(name))
    used |= dict(match_adam=None, peers=used["peers"][0] if "peers" in used else None)
    assert_true(read_help(("train", "image"), {name}), used, [])


@pytest.mark.parametrize("loss", ["logistic", "squared"])
@pytest.mark.parametrize("solver", ["sgd", "lbfgs", "bcd"])
def test_a_factorization_machine(solver, loss, monkeypatch):
    write_libsvm(Path("clicks.svm"), *clicks(200))
    words = ("train", "fm", "clicks.svm", f"--solver={solver}", f"--loss={loss}", "--threads=1")
    chosen = arguments_of(monkeypatch, Recipe, "__init__", *words)
    monkeypatch.undo()
    recipe = asdict(Recipe(**{name: value for name, value in chosen.items() if name != "self"}))
    printed = read_help(words[:2], {solver, f"{loss} {solver}"})
    numbers = {name for name in recipe.keys() & printed.keys() if printed[name][0].isdigit()}
    numbers -= {"v_lr", *["v_threshold"] * (solver == "bcd")}  # by the rows, and without factors
    assert {"dim", "epochs", "l2", "early_stopping"} < numbers
    assert_true(printed, {name: recipe[name] for name in numbers}, [])


def test_resume_has_the_runs_own(monkeypatch):
    options = dict(timeout=7, patience=70, checkpoint_seconds=77, checkpoint_epochs=7)
    options |= dict(device="cpu", loader_workers=0)
    given = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command("train", "image", DATA["image"](), "--epochs=1", "--out=run", *given)
    Path("run/model.safetensors").unlink()
    monkeypatch.setattr(resume, "run_training", run_training := mock.Mock())
    command("resume", "run")
    training = run_training.call_args.args[0].__self__
    assert training.faults.model_dump() | training.machine.model_dump() == options
    assert {printed_defaults("resume")[name] for name in options} == {"as before"}


@pytest.mark.parametrize("words", ["evaluate", "predict", "fed join"])
def test_a_trained_model_reads_as_in_training(words):
    printed = printed_defaults(*words.split())
    assert {printed[name] for name in ("label", "threshold", "min_agents")} == {"as in training"}
