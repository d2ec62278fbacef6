import os
import re
import signal

import pytest
import safetensors.torch
import torch
import transformers
from accelerate.state import AcceleratorState, PartialState
from support.commands import ROOT
from support.forked import looseknit
from support.texts import write_tiny_bert
from support.workers import Team, run_workers

from looseknit import UsageError
from looseknit.integrations import transformers_device
from looseknit.integrations.transformers import GossipTrainer
from looseknit.strategies import Local

NUMBERS = [{"x": torch.tensor(float(n))} for n in range(24)]


class Mean(torch.nn.Module):
    def __init__(self, dies_after):
        super().__init__()
        self.w, self.dies_after, self.seen = torch.nn.Parameter(torch.zeros(1)), dies_after, []

    def forward(self, x, return_loss=True):
        if len(self.seen) == self.dies_after:
            os.kill(os.getpid(), signal.SIGKILL)
        self.seen += x.tolist() * self.training
        return {"loss": (self.w - x).square().mean()}


def train(rank, folder, strategy, dies_after=None):
    arguments = transformers.TrainingArguments(
        folder,
        **dict(use_cpu=True, optim="sgd", learning_rate=0.05, lr_scheduler_type="constant"),
        **dict(max_grad_norm=0, per_device_train_batch_size=2, max_steps=12, logging_steps=1),
        **dict(eval_strategy="steps", eval_steps=6, save_steps=6, disable_tqdm=True),
    )
    model = Mean(dies_after if rank == 0 else None)
    options = dict(train_dataset=NUMBERS, eval_dataset=NUMBERS, strategy=strategy, timeout=2)
    (trainer := GossipTrainer(model, arguments, **options)).train()
    assert trainer.model_wrapped is model
    losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    return model.w.item(), model.seen, losses, trainer.is_world_process_zero()


def saved(folder):
    return safetensors.torch.load_file(folder / "checkpoint-12/model.safetensors")["w"].item()


def test_averaging_each_step_equals_one_process_on_the_joined_batches(tmp_path):
    results, w = run_workers(2, train, tmp_path, Local(sync_every=1)), 0
    seen = torch.tensor([result[1] for result in results])
    assert sorted(seen[:, :12].flatten().tolist()) == list(range(24))
    for batch in seen.split(2, dim=1):
        w -= 0.05 * 2 * (w - batch.mean().item())
    assert [result[0] for result in results] == pytest.approx([w, w])


def test_survivors_evaluate_and_save_their_mean_when_the_first_worker_dies(tmp_path):
    with Team(3) as team:
        workers = team.start_all(train, tmp_path, "gossip", 4)[1:]
        (w, seen, losses, leads), other = (worker.result() for worker in workers)
    assert (w, losses, leads, other[3]) == (other[0], other[2], True, False)
    assert seen[:8] != seen[8:16]  # each epoch has its own order
    assert saved(tmp_path) == pytest.approx(w)
    assert losses[-1] == pytest.approx((w - torch.arange(24)).square().mean().item(), rel=1e-4)


def train_bert(rank, folder):
    class Dies(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if (rank, state.global_step) == (0, 2):
                os.kill(os.getpid(), signal.SIGKILL)

    every_epoch = dict(eval_strategy="epoch", save_strategy="epoch", num_train_epochs=4)
    worst = dict(load_best_model_at_end=True, metric_for_best_model="loss", greater_is_better=True)
    arguments = transformers.TrainingArguments(
        folder / "out", use_cpu=True, learning_rate=0.01, **every_epoch, **worst
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder / "bert")
    data = [{"input_ids": torch.tensor([2, 5 + n % 2]), "labels": n % 2} for n in range(72)]
    options = dict(train_dataset=data, eval_dataset=data, callbacks=[Dies], timeout=2)
    (trainer := GossipTrainer(model, arguments, **options)).train()
    trainer.save_model(folder / "final")
    return trainer.state.best_model_checkpoint, model.classifier.weight.tolist()


def test_a_new_leader_saves_a_pretrained_model_and_all_load_the_chosen_one(tmp_path):
    write_tiny_bert(tmp_path / "bert")
    with Team(3) as team:
        one, other = (worker.result() for worker in team.start_all(train_bert, tmp_path)[1:])
    assert one == other
    assert not one[0].endswith("checkpoint-12")
    for folder in (one[0], tmp_path / "final"):
        weights = safetensors.torch.load_file(f"{folder}/model.safetensors")
        assert weights["classifier.weight"].tolist() == one[1]


@pytest.mark.parametrize("imported_first", [True, False])
def test_each_task_of_srun_takes_one_gpu(tmp_path, monkeypatch, imported_first):
    slurm = dict(PROCID=5, LOCALID=2, NTASKS=8, STEP_ID=0, NODELIST="here")
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    chosen = []
    monkeypatch.setattr(PartialState, "default_device", torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    monkeypatch.setattr(transformers.Trainer, "_move_model_to_device", lambda *_: None)
    monkeypatch.setattr("accelerate.state.check_cuda_p2p_ib_support", lambda: True)
    monkeypatch.setattr(PartialState, "_shared_state", {})
    monkeypatch.setattr(AcceleratorState, "_shared_state", {})
    with monkeypatch.context() as earlier:
        if not imported_first:
            earlier.setattr(transformers_device, "find_placement", lambda: None)
        arguments = transformers.TrainingArguments(tmp_path, per_device_train_batch_size=3)
    assert arguments.train_batch_size == (3 if imported_first else 12)
    trainer = GossipTrainer(Mean(None), arguments, train_dataset=NUMBERS)
    assert {*chosen, arguments.device, trainer.accelerator.device} == {torch.device("cuda:2")}
    loader = trainer.get_train_dataloader()
    assert (loader.total_batch_size, len(loader)) == (3, 1)


def plain_world_size(rank, folder):
    arguments = transformers.TrainingArguments(folder, use_cpu=True)
    had_group = torch.distributed.is_initialized()
    return had_group, transformers.Trainer(Mean(None), arguments).accelerator.num_processes


def test_a_group_is_opened_only_for_the_plain_trainer(tmp_path):
    assert run_workers(2, plain_world_size, tmp_path) == [(False, 2)] * 2


def test_a_checkpoint_that_no_worker_has_is_refused(tmp_path):
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True)
    with pytest.raises(UsageError, match="No worker has a checkpoint in"):
        GossipTrainer(Mean(None), arguments, train_dataset=NUMBERS).train(True)


def test_the_lora_example(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(write_tiny_bert(tmp_path / "bert"))
    tokenizer.save_pretrained(tmp_path / "gpt")
    sizes = dict(vocab_size=len(tokenizer), n_embd=64, n_layer=1, n_head=2, initializer_range=0.1)
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).save_pretrained(tmp_path / "gpt")
    (tmp_path / "a.txt").write_text("the film was great " * 1200)
    script = [ROOT / "examples" / "transformers_lora.py", "gpt", "a.txt", "adapter"]
    output = looseknit("launch", "--workers=2", *script, cwd=tmp_path).stdout
    ((before, after),) = re.findall(r"(\S+) before, (\S+) after", output)
    assert float(after) < float(before) / 2
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()
