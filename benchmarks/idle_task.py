"""A task with as many weights as the ALBERT recipe, 11.5 MB, to run with no local work."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import looseknit

SIZES = [1_495_296, 65_536, 39_936, *[97_344] * 5, *[389_376] * 2, *[438] * 15]


class Idle(looseknit.Task):
    def build_model(self):
        return Weights(torch.rand(size) for size in SIZES)

    def read(self, data, *, labelled):
        return TensorDataset(torch.zeros(1000, 2), torch.zeros(1000).long())


class Weights(nn.ParameterList):
    def __call__(self, inputs):
        return inputs
