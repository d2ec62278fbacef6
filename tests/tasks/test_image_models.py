import huggingface_hub
import pytest
import safetensors.torch
import torch
from sklearn.datasets import load_sample_image
from sklearn.metrics import log_loss, top_k_accuracy_score

from looseknit.tasks.image.cnn import small_cnn
from looseknit.tasks.image.resnet import resnet18, resnet50
from looseknit.tasks.image.settings import ImageSpec
from looseknit.tasks.image.task import ImageTask
from looseknit.training.evaluation import score

# Among ImageNet's classes: bell cote, monastery, palace and stupa.
TEMPLES = {442, 663, 698, 832}


@pytest.mark.parametrize(("build", "count"), [(resnet18, 11_689_512), (resnet50, 25_557_032)])
def test_resnets_have_torchvisions_size_and_the_recipes_first_weights(build, count):
    model = build(1000)
    assert sum(parameter.numel() for parameter in model.parameters()) == count
    last_norm = "bn2" if build is resnet18 else "bn3"
    zeros = {name for name, p in model.named_parameters() if "weight" in name and not p.any()}
    assert zeros == {name for name, _ in model.named_parameters() if f"{last_norm}.weight" in name}
    assert model.fc.weight.std().item() == pytest.approx(0.01, rel=0.02)


@pytest.mark.parametrize("build", [resnet18, resnet50])
def test_timms_weights_load_and_recognise_a_photo(build):
    try:
        path = huggingface_hub.hf_hub_download(
            f"timm/{build.__name__}.a1_in1k", "model.safetensors"
        )
    except OSError as error:
        pytest.skip(f"needs huggingface.co: {error}")
    model = build(1000).eval()
    model.load_state_dict(safetensors.torch.load_file(path), strict=True)
    photo = torch.tensor(load_sample_image("china.jpg")[::2, :440:2].copy()) / 255
    photo = (photo - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    assert TEMPLES & set(model(photo.permute(2, 0, 1)[None])[0].topk(3).indices.tolist())


@pytest.mark.parametrize("size", [4, 7, 28, 33, 100])
def test_the_cnn_takes_any_size(size):
    assert small_cnn(3, size, 5)(torch.zeros(2, 3, size, size)).shape == (2, 5)


@pytest.mark.parametrize("classes", [3, 12])
def test_scores_equal_scikit_learns(classes):
    spec = ImageSpec(model="cnn", classes=[], size=4, augment="none", mean=[0], std=[1])
    model, inputs = torch.nn.Linear(4, classes), torch.randn(101, 4)
    targets = torch.arange(101) % classes
    scores = score(ImageTask(spec), model, zip(inputs.split(7), targets.split(7), strict=True))
    probabilities = model(inputs).double().softmax(1).detach()
    assert scores == pytest.approx(
        {
            "examples": 101,
            "accuracy": top_k_accuracy_score(targets, probabilities, k=1),
            "top5": top_k_accuracy_score(targets, probabilities, k=5) if classes > 5 else 1,
            "logloss": log_loss(targets, probabilities),
        }
    )
