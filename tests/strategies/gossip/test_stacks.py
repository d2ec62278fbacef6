import math
import random

import pytest
import torch

from looseknit.strategies.gossip.stacks import divide


@pytest.mark.parametrize("seed", range(20))
def test_each_number_has_one_place_in_one_stack(seed):
    chance = random.Random(seed)
    sides = [0, 1, 3, 17, 64, 64, 301]
    shapes = [chance.choices(sides, k=chance.randint(0, 2)) for _ in range(12)]
    shapes += [[64, 32, 3, 3], [1, 70, 64], [chance.randint(1, 200_000)]]
    seen = [torch.zeros(shape) for shape in shapes]
    for part in divide([tensor.shape for tensor in seen]):
        room = torch.zeros(part.length)
        for tile, view in part.places(room):
            tile.of(seen[tile.parameter]).add_(view.add_(1))
        assert room.max() == 1
    assert all((tensor == 1).all() for tensor in seen)


def test_a_large_model_goes_in_small_even_parts_and_few_batches():
    layer = [(2304, 768), (768, 768), (3072, 768), (768, 3072), (768,), (768,), (3072,)]
    shapes = [torch.Size(shape) for shape in [(50257, 768), *layer * 12]]
    parts, count = divide(shapes), sum(map(math.prod, shapes))
    assert max(part.length for part in parts) < count / 20
    assert sum(len(part.stacks) for part in parts) < 0.7 * len(shapes)
