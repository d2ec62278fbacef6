import math

import pytest
import torch

from looseknit.cluster.message import Message
from looseknit.strategies import codec
from looseknit.strategies.codec import on_cpu, on_device
from looseknit.strategies.codec.layout import largest_bytes

BLOCKS = 50
LENGTH = BLOCKS * 256


@pytest.fixture(params=[on_cpu, on_device], ids=["numba", "tensors"])
def kernels(request, monkeypatch, device):
    if device != "cpu" and request.param is on_cpu:
        pytest.skip("Numba's kernels run on the CPU")
    monkeypatch.setattr(codec, "_kernels", lambda x: request.param)


def decoded(message, like):
    reference = torch.zeros_like(like)
    codec.mix(torch.zeros_like(like), reference, message, message, share=0.5)
    return reference


def round_trip(x, budget):
    return decoded(codec.encode(x, torch.zeros_like(x), budget), x)


def uneven(seed):
    """Heavy tails, and blocks of very different sizes."""
    torch.manual_seed(seed)
    return (torch.randn(BLOCKS, 256) ** 3 * torch.randn(BLOCKS, 1).mul(3).exp()).flatten()


@pytest.mark.parametrize(("bits", "error"), [(1, 1 - 2 / math.pi), (2, 0.1188), (3, 0.0374)])
def test_the_error_on_normal_numbers_is_the_best_for_even_steps(kernels, device, bits, error):
    """Max (1960) gives these for uniform quantizers."""
    x = torch.randn(LENGTH, generator=torch.manual_seed(0)).to(device)
    left = x - round_trip(x, BLOCKS * (4 + 32 * bits))
    assert left.square().mean().item() == pytest.approx(error, rel=0.07)


@pytest.mark.parametrize("budget", [0, 35, 36, 500, 3000, 10**6])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_message_fits_its_budget_and_no_block_gets_worse(kernels, device, budget, dtype):
    x = uneven(budget).to(device, dtype)
    message = codec.encode(x, torch.zeros_like(x), budget)
    assert len(message.body) <= largest_bytes(LENGTH, budget)
    left = (x - decoded(message, x)).view(BLOCKS, -1).norm(dim=1)
    assert (left <= x.view(BLOCKS, -1).norm(dim=1)).all()
    assert budget < 36 or left.norm() < x.norm()


def test_equal_blocks_share_a_budget_too_small_for_all(kernels, device):
    x = torch.ones(LENGTH, device=device)
    assert round_trip(x, 36 * 7).sum().item() == pytest.approx(7 * 256)


def test_blocks_that_are_zero_or_not_finite_are_not_sent(kernels, device):
    x = torch.ones(4, 256, device=device)
    x[0], x[1, 5], x[2, 7] = 0, math.nan, math.inf
    sums = round_trip(x.flatten(), 10**4).view(4, 256).sum(1)
    assert sums.tolist() == pytest.approx([0, 0, 0, 256])


def test_both_kinds_of_kernel_speak_one_format(monkeypatch):
    x, results = uneven(1), []
    for writer, reader in [(on_cpu, on_cpu), (on_cpu, on_device), (on_device, on_cpu)]:
        monkeypatch.setattr(codec, "_kernels", lambda x, kernels=writer: kernels)
        message = codec.encode(x, torch.zeros_like(x), 4000)
        monkeypatch.setattr(codec, "_kernels", lambda x, kernels=reader: kernels)
        results.append(decoded(message, x))
    for other in results[1:]:
        assert (other - results[0]).norm() < 1e-5 * x.norm()


def test_a_cut_message_is_refused_before_a_kernel_sees_it():
    x = uneven(0)
    with pytest.raises(ValueError, match="length"):
        decoded(Message(codec.encode(x, torch.zeros_like(x), 4000).data[:-32]), x)
