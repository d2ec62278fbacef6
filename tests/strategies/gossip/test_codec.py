import math
import random

import pytest
import torch

from looseknit.strategies.gossip import kernels
from looseknit.strategies.gossip.codec import Format, Shape, decode, encode

FORMATS = [Format(3), Format(5), Format(15), Format(255), Format(5, 1), Format(5, 4)]


def round_trip(matrices, form):
    shape = Shape(*matrices.shape)
    values = matrices.new_zeros(shape.length)
    values[: matrices.numel()] = matrices.flatten()
    code = encode(values, shape, form, torch.Generator(values.device).manual_seed(0))
    assert (code.dtype, len(code)) == (torch.uint8, form.size(shape))
    decoded = decode(code, shape, form, out=torch.full_like(values, math.nan))
    assert not decoded[matrices.numel() :].any()
    return decoded[: matrices.numel()].view_as(matrices)


def lost(matrices, form):
    return float((round_trip(matrices, form) - matrices).square().sum() / matrices.square().sum())


@pytest.mark.parametrize(("levels", "error"), [(3, 0.1902), (5, 0.0822), (15, 0.0131)])
def test_normal_numbers_lose_what_the_best_even_levels_do(levels, error, device):
    """From Max (1960), Quantizing for minimum distortion, table 2."""
    noise = torch.randn(1, 300, 400, generator=torch.manual_seed(0)).to(device)
    assert lost(noise, Format(levels)) == pytest.approx(error, rel=0.06)


@pytest.mark.parametrize("sides", [(64, 256), (256, 64)])
def test_factors_keep_most_of_what_the_singular_vectors_do(sides, device):
    torch.manual_seed(0)
    sizes = 1 / torch.arange(1, 33)
    matrices = (torch.randn(3, sides[0], 32) * sizes @ torch.randn(3, 32, sides[1])).to(device)
    energy = torch.linalg.svdvals(matrices).square()
    best = float(energy[:, :4].sum() / energy.sum())
    assert 0.82 * best < 1 - lost(matrices, Format(5, 4)) < best


@pytest.mark.parametrize("seed", range(20))
def test_a_code_always_leaves_less_than_it_was_given(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    shape = chance.randint(1, 3), chance.randint(8, 70), chance.randint(8, 70)
    dtype = chance.choice([torch.float32, torch.float64])
    matrices = torch.randn(shape, dtype=dtype) ** chance.choice([1, 5])
    matrices *= 10 ** chance.uniform(-6, 4)
    for form in FORMATS:
        assert lost(matrices, form) < 1


@pytest.mark.parametrize("form", FORMATS[:5])
def test_a_lone_number_is_sent_at_once_and_zeros_stay_zeros(form):
    matrices = torch.zeros(2, 50, 60)
    matrices[0, 7, 9] = 3
    decoded = round_trip(matrices, form)
    assert decoded.count_nonzero() == 1
    assert decoded[0, 7, 9] == pytest.approx(3, rel=0.03)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("bad", [math.nan, math.inf, 3e38])
def test_what_is_not_finite_is_never_sent(form, bad, device):
    matrices = torch.randn(2, 50, 60, device=device)
    matrices[0, 7, 9] = bad
    assert round_trip(matrices, form).isfinite().all()


@pytest.mark.parametrize("form", FORMATS[:4])
def test_the_kernels_write_and_read_what_tensor_operations_do(form):
    shape = Shape(1, 1, 120 * 50)
    values = torch.randn(shape.length, generator=torch.manual_seed(0)) ** 3
    values[:120], values[130], values[250], values[370] = 0, math.nan, math.inf, 3e38
    code = torch.empty(form.size(shape), dtype=torch.uint8)
    kernels.encode(values, form, code)
    kernels.decode(code, form, found := torch.empty_like(values))
    assert found.equal(decode(code, shape, form, torch.empty_like(values)))
    assert not found[:480].any()
    expected = round_trip(values.view(shape), form).flatten()
    torch.testing.assert_close(found[480:], expected[480:], rtol=0.01, atol=0)
