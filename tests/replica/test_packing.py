import io
from collections import Counter

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as schedulers

from looseknit import UsageError
from looseknit.replica.packing import load, pack, unpack

TENSORS = [
    torch.tensor(2**60 + 1),
    torch.zeros(0, 3),
    torch.tensor([True]),
    torch.randn(3).bfloat16(),
    torch.randn(2, dtype=torch.complex64),
    torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    torch.eye(3).to_sparse(1),
]


def round_trip(state, into=None):
    return load(unpack(io.BytesIO(b"".join(pack(state)))), into)


@pytest.mark.parametrize("tensor", TENSORS)
def test_a_tensor_comes_back_as_it_was(tensor):
    torch.testing.assert_close(round_trip([tensor, tensor]), [tensor] * 2, check_stride=True)


def test_plain_values_keep_their_types():
    state = {
        3: (None, True, 2**70, -float("inf"), "tensor"),
        ("a", 1): ["list", [{1}], Counter([5, 5])],
        "numpy": [np.float64(0.1), np.int32(2), np.arange(3, dtype=np.uint32)],
    }
    assert repr(round_trip(state)) == repr(state)


@pytest.mark.parametrize(
    "create",
    [
        lambda o: schedulers.OneCycleLR(o, 0.1, total_steps=20),
        lambda o: schedulers.LambdaLR(o, lambda step: 0.9**step),
        lambda o: schedulers.CyclicLR(o, 0.01, 0.1, 3),
        lambda o: schedulers.ReduceLROnPlateau(o),
        lambda o: schedulers.SequentialLR(
            o, [schedulers.LinearLR(o), schedulers.CosineAnnealingLR(o, 9)], [2]
        ),
    ],
)
def test_torchs_schedulers_are_saved_whole(create):
    state = create(torch.optim.SGD([torch.zeros(1)], momentum=0.9)).state_dict()
    assert round_trip(state) == state


def test_what_would_need_pickle_is_named():
    with pytest.raises(UsageError, match=r"state\['a'\]\['b'\] holds a function"):
        pack({"state": {"a": {"b": lambda: 0}}})
