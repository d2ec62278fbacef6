"""A task of your own: rows of numbers, with the class last.

looseknit train examples/own_task.py:Rows a.txt b.txt --out run
looseknit fed simulate examples/own_task.py:Rows a.txt b.txt --out run
"""

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import looseknit


class Rows(looseknit.Task):
    def build_model(self):
        return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3))

    def read(self, data, *, labelled):
        rows = torch.tensor(np.vstack([np.loadtxt(path) for path in data]))
        return TensorDataset(rows[:, :4].float(), rows[:, -1].long())
