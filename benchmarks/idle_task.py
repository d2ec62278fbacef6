"""Tasks whose rounds are mostly overhead."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import looseknit

SIZES = [1_495_296, 65_536, 39_936, *[97_344] * 5, *[389_376] * 2, *[438] * 15]


class Small(looseknit.Task):
    """Four quick steps for each of 20 clients."""

    def build_model(self):
        return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def read(self, data, *, labelled):
        inputs = torch.randn(2560, 64, generator=torch.Generator().manual_seed(0))
        return TensorDataset(inputs, inputs[:, :10].argmax(dim=1))


class Idle(looseknit.Task):
    """As many weights as the ALBERT recipe, 11.5 MB, to run with no local work."""

    def build_model(self):
        return Weights(torch.rand(size) for size in SIZES)

    def read(self, data, *, labelled):
        return TensorDataset(torch.zeros(1000, 2), torch.zeros(1000).long())


class Weights(nn.ParameterList):
    def __call__(self, inputs):
        return inputs
