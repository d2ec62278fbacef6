import random
import zlib

import pytest
import torch

from looseknit.replica import Weights, fragments
from looseknit.replica.checks import all_finite, checksum, has_nan
from looseknit.replica.growth import Growth


@pytest.fixture(autouse=True)
def short_fragments(monkeypatch):
    monkeypatch.setattr(fragments, "LENGTH", 7)


def odd_tensors(device):
    return [
        torch.randn(4, 3, 2, 2, device=device).to(memory_format=torch.channels_last),
        torch.randn(70, 20, device=device).t(),
        torch.randn(6, 6, device=device)[::2, 1:],
        torch.randn(5, device=device).bfloat16(),
        torch.randn((), device=device),
        torch.randn(0, 3, device=device),
        torch.randn(3, dtype=torch.complex64, device=device),
    ]


def test_any_layout_and_dtype_survives_reading_writing_and_swapping(device):
    tensors = odd_tensors(device)
    before, weights = [tensor.clone() for tensor in tensors], Weights(tensors)
    other = weights.blank()
    for fragment in weights.fragments:
        other.write(fragment, weights.read(fragment))
        weights.write(fragment, 2 * weights.read(fragment))
    torch.testing.assert_close(tensors, [2 * tensor for tensor in before])
    torch.testing.assert_close(other.tensors(), Weights(before).tensors(), check_dtype=False)
    weights.swap(other)
    torch.testing.assert_close(tensors, before)
    weights.swap(other)
    torch.testing.assert_close(tensors, [2 * tensor for tensor in before])


@pytest.mark.parametrize("seed", range(30))
def test_a_span_is_that_part_of_the_tensors_memory_end_to_end(seed):
    chance, memory, tensors, held = random.Random(seed), torch.arange(1.0, 4000), [], []
    for block in memory.split(1000):
        shape = [chance.randint(1, 5) for _ in range(chance.randint(1, 4))]
        tensor = block[: torch.Size(shape).numel()].view(shape)
        tensor = tensor[tuple(slice(None, None, chance.choice([1, 1, 2])) for _ in shape)]
        tensors.append(tensor.permute(chance.sample(range(len(shape)), len(shape))))
        held += sorted(tensor.flatten().tolist())
    weights = Weights(tensors)
    span = slice(*sorted(chance.sample(range(len(held) + 1), 2)))
    assert weights.read(span).tolist() == held[span]
    assert weights.flat().tolist() == held + [0] * (-len(held) % 256)
    weights.add(span, -weights.read(span))
    assert ((memory == 0).nonzero().flatten() + 1).tolist() == held[span]


def test_adding_to_bfloat16_rounds_once(device):
    tensor = torch.ones(1, dtype=torch.bfloat16, device=device)
    # As a bfloat16 this is 2^-8, a tie that rounds back to 1.
    Weights([tensor]).add(slice(0, 1), torch.tensor([2**-8 + 2**-20]))
    assert tensor.item() == 1 + 2**-7


def test_a_parameter_whose_data_was_replaced_is_followed():
    parameter = torch.nn.Parameter(torch.zeros(2, 2))
    weights = Weights([parameter])
    parameter.data = torch.tensor([[1.0, 3], [2, 4]]).t()
    assert weights.flat()[:4].tolist() == [1, 2, 3, 4]
    weights.write(slice(1, 3), torch.zeros(2))
    assert parameter.tolist() == [[1, 0], [0, 4]]


@pytest.mark.parametrize("number", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("index", [0, 1, 2, 3, 4, 6])
def test_one_number_that_is_not_finite_is_found(number, index, device):
    tensors = odd_tensors(device)
    weights = Weights(tensors)
    growth = Growth(weights)
    assert growth.excess() == 1 and all_finite(tensors)
    tensors[index][(-1,) * tensors[index].dim()] = number
    assert has_nan(tensors) == (number != number)
    assert not all_finite(tensors)
    growth.after_step([1.0])
    assert not tensors[index].isfinite().all()  # which waits for the device
    assert growth.excess(wait=False) == growth.excess() == torch.inf


def test_a_checksum_is_of_the_numbers_in_row_major_order():
    tensors = [tensor for tensor in odd_tensors("cpu") if tensor.dtype != torch.bfloat16]
    tensors.append(torch.randn(8, 2)[:, 0])
    assert checksum(tensors) == zlib.crc32(b"".join(t.numpy().tobytes() for t in tensors))
