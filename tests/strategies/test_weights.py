import torch

from looseknit.strategies.weights import Weights


def odd_tensors(device):
    return [
        torch.randn(4, 3, 2, 2, device=device).to(memory_format=torch.channels_last),
        torch.randn(700, 200, device=device).t(),
        torch.randn(6, 6, device=device)[::2, 1:],
        torch.randn(5, device=device).bfloat16(),
        torch.randn((), device=device),
        torch.randn(0, 3, device=device),
        torch.randn(3, dtype=torch.complex64, device=device),
    ]


def test_any_layout_and_dtype_survives_reading_writing_and_swapping(device):
    tensors = odd_tensors(device)
    before, weights = [tensor.clone() for tensor in tensors], Weights(tensors)
    weights.write(2 * weights.read())
    torch.testing.assert_close(tensors, [2 * tensor for tensor in before])
    weights.swap()
    torch.testing.assert_close(tensors, before)
    weights.swap()
    torch.testing.assert_close(tensors, [2 * tensor for tensor in before])


def test_adding_to_bfloat16_rounds_once(device):
    tensor = torch.ones(1, dtype=torch.bfloat16, device=device)
    weights = Weights([tensor])
    # As a bfloat16 this is 2^-8, a tie that rounds back to 1.
    weights.add(torch.full_like(weights.scratch, 2**-8 + 2**-20))
    assert tensor.item() == 1 + 2**-7


def test_a_parameter_whose_data_was_replaced_is_followed():
    parameter = torch.nn.Parameter(torch.zeros(2))
    weights = Weights([parameter])
    parameter.data = torch.ones(2)
    weights.write(3 * weights.read())
    assert parameter.tolist() == [3, 3]
