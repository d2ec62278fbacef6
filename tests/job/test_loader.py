import random

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

from looseknit import UsageError
from looseknit.job.loader import Loader
from looseknit.job.position import Position
from looseknit.job.shares import Share


def draws(index):
    return torch.tensor([index, random.random(), np.random.rand(), torch.rand(()).item()])


class Augmented:
    def __len__(self):
        return 21

    def __getitem__(self, index):
        return draws(index)


class Stream(IterableDataset):
    def __iter__(self):
        return map(draws, random.sample(range(21), 21))


def loader(dataset, worker=(0, 1), batch_size=4, seed=0, position=None, **options):
    return Loader(dataset, batch_size, worker, position or Position(), None, seed, **options)


def in_order(*loaders):
    rows = torch.cat([batch for batches in loaders for batch in batches])
    return rows[rows[:, 0].argsort()]


@pytest.mark.parametrize("seed", range(200))
def test_shares_cover_the_data_once_in_as_many_batches(seed):
    chance = random.Random(seed)
    size, batch_size, count = chance.randint(1, 9), chance.randint(1, 9), chance.randint(0, 200)
    shares = [Share(rank, size, batch_size) for rank in range(size)]
    dealt = [list(share.batches(range(count))) for share in shares]
    batches = [batch for own in dealt for batch in own]
    assert sorted(index for batch in batches for index in batch) == list(range(count))
    assert [share.count(count) for share in shares] == [len(own) for own in dealt]
    assert all(len(batch) <= batch_size for batch in batches)
    if batch_size >= 2 and count >= size:
        assert len({len(own) for own in dealt}) == 1
    if batch_size >= 4 and count >= 2 * size:
        assert all(len(batch) >= 2 for batch in batches)


def test_drop_last_leaves_only_full_steps():
    assert list(Share(1, 2, 2, drop_last=True).batches(range(11))) == [[1, 3], [5, 7]]


@pytest.mark.parametrize("dataset", [Augmented(), Stream()])
def test_augmentation_does_not_depend_on_who_reads(dataset):
    alone = in_order(loader(dataset))
    assert alone[:, 0].tolist() == list(range(21))
    assert torch.equal(in_order(*(loader(dataset, (rank, 3), 2) for rank in range(3))), alone)
    assert not torch.equal(in_order(loader(dataset, seed=1)), alone)


def test_loader_processes_follow_the_epoch():
    here, there = loader(Augmented()), loader(Augmented(), num_workers=2, persistent_workers=True)
    first, second = list(here), list(here)
    torch.testing.assert_close([list(there), list(there)], [first, second])
    assert not torch.equal(first[0][:, 0], second[0][:, 0])


@pytest.mark.parametrize("dataset", [Augmented(), Stream()])
def test_reading_leaves_the_users_random_numbers_alone(dataset):
    def after(action):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        action()
        return draws(0)

    assert torch.equal(after(lambda: list(loader(dataset))), after(lambda: None))


def test_progress_counts_delivered_batches_not_prefetched_ones():
    position = Position()
    position.begin_epoch(1, 2)
    batches = iter(loader(range(40), position=position, num_workers=1, prefetch_factor=8))
    next(batches), next(batches)
    assert position.fraction == pytest.approx(0.55)


def test_a_sampler_is_refused():
    with pytest.raises(UsageError, match="sampler"):
        loader(range(4), sampler=[0])
