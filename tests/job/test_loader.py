import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

from looseknit import UsageError, distribute
from looseknit.job.data.loader import Loader, Pass
from looseknit.job.data.sharding import Share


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


class Seat:
    def __init__(self, seat, seats):
        self.share = lambda: Share(seat, seats)

    def compare_stream(self, loader, beginning):
        pass

    def lead(self, loader):
        return (batch for _, batch in loader.read(Pass(loader.passes, self.share())))


def loader(dataset, worker=(0, 1), batch_size=4, **options):
    return Loader(dataset, batch_size, Seat(*worker), **options)


def in_order(*loaders):
    rows = torch.cat([batch for batches in loaders for batch in batches])
    return rows[rows[:, 0].argsort()]


@pytest.mark.parametrize("seed", range(200))
def test_shares_cover_the_data_once_in_as_many_batches(seed):
    chance = random.Random(seed)
    size, batch_size, count = chance.randint(1, 9), chance.randint(1, 9), chance.randint(0, 200)
    shares = [loader(range(count), (r, size), batch_size, collate_fn=list) for r in range(size)]
    dealt = [list(share) for share in shares]
    batches = [batch for own in dealt for batch in own]
    assert sorted(index for batch in batches for index in batch) == list(range(count))
    assert [len(share) for share in shares] == [len(own) for own in dealt]
    assert all(len(batch) <= batch_size for batch in batches)
    if batch_size >= 2 and count >= size:
        assert len({len(own) for own in dealt}) == 1
    if batch_size >= 4 and count >= 2 * size:
        assert all(len(batch) >= 2 for batch in batches)


def test_drop_last_leaves_only_full_steps():
    batches = loader(range(11), (1, 2), 2, shuffle=False, drop_last=True, collate_fn=list)
    assert list(batches) == [[1, 3], [5, 7]]


@pytest.mark.parametrize("seed", range(50))
def test_claimed_batches_cover_the_data_once_at_any_paces(seed):
    chance, tickets = random.Random(seed), itertools.count()
    size, batch_size, count = chance.randint(1, 6), chance.randint(1, 9), chance.randint(0, 200)
    start = chance.randint(0, count)
    readers = [
        loader(range(count), batch_size=batch_size, shuffle=False, collate_fn=list).read(
            Pass(0, Share(seat, size, start), start, tickets)
        )
        for seat in range(size)
    ]
    seen = []
    while readers:
        reader = chance.choices(readers, weights=range(1, len(readers) + 1))[0]
        if step := next(reader, None):
            seen += step[1]
        else:
            readers.remove(reader)
    assert sorted(seen) == list(range(start, count))


@pytest.mark.parametrize("dataset", [Augmented(), Stream()])
@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_a_pass_goes_on_from_any_batch(dataset, batch_size):
    batches = loader(dataset, batch_size=batch_size)
    whole = list(batches.read(Pass(3, Share(0, 2))))
    for index, (done, _) in enumerate(whole):
        torch.testing.assert_close(
            list(batches.read(Pass(3, Share(0, 2, done), done))), whole[index:]
        )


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
    model = torch.nn.Linear(1, 1)
    with distribute(model, torch.optim.SGD(model.parameters())) as job:
        epochs = job.epochs(2)
        next(epochs), next(epochs)
        batches = iter(job.loader(range(40), 4, num_workers=1, prefetch_factor=8))
        next(batches), next(batches)
        assert job.progress == pytest.approx(0.55)


def test_a_sampler_is_refused():
    with pytest.raises(UsageError, match="sampler"):
        loader(range(4), sampler=[0])
