"""LoRA for text, and pretrained image models. Both start from tiny models that are made here."""

import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image
from support.pictures import colour_folders
from support.sparse import command, summary
from support.texts import write_reviews, write_tiny_bert

import looseknit
from looseknit.errors import UsageError
from looseknit.tasks.registry import create_task
from looseknit.tasks.settings import TaskSettings
from looseknit.training.settings import StepSettings
from looseknit.training.stepper import Stepper

VIT = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)


def write_resnet(folder, processor=None):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    processor = processor or transformers.ConvNextImageProcessorPil(size={"shortest_edge": 28})
    processor.save_pretrained(folder)
    return folder


def write_vit(folder):
    config = transformers.ViTConfig(image_size=16, patch_size=8, **VIT)
    transformers.ViTModel(config).save_pretrained(folder)
    transformers.ViTImageProcessorPil(size=16, image_mean=[0.1, 0.5, 0.7]).save_pretrained(folder)
    return folder


def image_task(model, data, **options):
    return create_task("image", TaskSettings(model=str(model), **options), [str(data)])


def test_lora_trains_adapters_and_the_head_and_the_run_stands_alone(tmp_path):
    base, data = write_tiny_bert(tmp_path / "base"), write_reviews(tmp_path / "a.csv", 64)
    before = safetensors.torch.load_file(base / "model.safetensors")
    options = ["--model", base, "--lora=8", "--lr=0.01", "--batch-size=8", "--epochs=8"]
    command("train", "text", data, *options, "--out", run := tmp_path / "run")
    model = create_task("text", TaskSettings(model=str(base), lora=2), [str(data)]).first_model()
    trained = [name for name, weights in model.named_parameters() if weights.requires_grad]
    assert {"lora_" in name for name in trained if "classifier" not in name} == {True}
    assert {"lora_" in name for name in trained if "classifier" in name} == {False}
    shutil.rmtree(base)
    assert summary(run)["accuracy"] > 0.9
    command("export", run, "--to=transformers", "--out", out := tmp_path / "merged")
    merged = transformers.pipeline("text-classification", str(out), device="cpu")
    (ours,), (theirs,) = looseknit.load(run).predict(["awful film"]), merged("awful film")
    assert (ours["prediction"], ours["probability"]) == (
        "bad",
        pytest.approx(theirs["score"], 1e-4),
    )
    embeddings = merged.model.get_input_embeddings().weight
    assert torch.equal(embeddings, before["embeddings.word_embeddings.weight"])
    with pytest.raises(UsageError, match="--lora is for a pretrained"):
        create_task("text", TaskSettings(model="albert", lora=2), [str(data)])


@pytest.mark.parametrize("write", [write_resnet, write_vit])
def test_a_pretrained_model_gets_its_weights_and_its_own_pixels(tmp_path, write):
    base, data = write(tmp_path / "base"), colour_folders(tmp_path / "a", count=1)
    task = image_task(base, data)
    coarse = np.random.default_rng(0).integers(0, 256, (3, 4, 3), np.uint8)
    photo = Image.fromarray(coarse).resize((96, 64), Image.Resampling.BICUBIC)
    processor = transformers.AutoImageProcessor.from_pretrained(base, backend="pil")
    theirs = processor(photo, return_tensors="pt")["pixel_values"][0]
    torch.testing.assert_close(task.examples_of([photo])[0][0], theirs, atol=0.05, rtol=0)
    saved = transformers.AutoModel.from_pretrained(base).state_dict()
    for name, weights in task.first_model().transformer.base_model.state_dict().items():
        assert torch.equal(weights, saved[name])
    larger = image_task(base, data, image_size=32)
    assert larger.first_model()(larger.examples_of([photo] * 2)[0][0][None]).shape == (1, 3)


def test_a_tuned_image_model_stands_alone(tmp_path):
    base, data = write_resnet(tmp_path / "base"), colour_folders(tmp_path / "a")
    options = ["--model", base, "--lr=0.002", "--batch-size=3"]
    command("train", "image", data, *options, "--out", run := tmp_path / "run")
    shutil.rmtree(base)
    assert summary(run)["epoch"] == 3
    rows = looseknit.load(run).predict([data / "red/0.jpg", data / "blue/0.jpg"])
    assert [row["prediction"] for row in rows] == ["red", "blue"]


def test_a_new_head_learns_faster_than_the_body_whose_statistics_stay(tmp_path):
    task = image_task(write_resnet(tmp_path / "base"), colour_folders(tmp_path / "a", count=1))
    model, batch = task.first_model(), (torch.randn(2, 3, 28, 28), torch.arange(2))
    stepper = Stepper(model, StepSettings(optimizer="adamw"), torch.device("cpu"))
    stepper.step(lambda x, y: task.loss(model(x), y), 1e-4, batch)
    head = model.transformer.classifier[-1].weight  # Adam's first step from 0 is its rate
    assert head.abs().max().item() == pytest.approx(60e-4, rel=1e-3)
    assert not any(b.any() for name, b in model.named_buffers() if "running_mean" in name)


def test_a_model_whose_pixels_would_be_wrong_is_refused(tmp_path):
    data = colour_folders(tmp_path / "a", count=1)
    blue_first = write_resnet(tmp_path / "bgr", transformers.MobileViTImageProcessorPil())
    with pytest.raises(UsageError, match="prepares its images otherwise"):
        image_task(blue_first, data)
    with pytest.raises(UsageError, match="not one of Transformers' own image classifiers"):
        image_task(write_tiny_bert(tmp_path / "bert"), data)
    (tmp_path / "config.json").write_text('{"architecture": "resnet18", "pretrained_cfg": {}}')
    with pytest.raises(UsageError, match="needs timm, which looseknit does not run"):
        image_task(tmp_path, data)
