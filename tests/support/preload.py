"""What the fork server loads once, so that each worker process starts at once."""

import gc

import lightning  # noqa: F401
import sklearn.datasets  # noqa: F401
import torch._dynamo  # the first optimizer imports it
import torch.distributed.fsdp  # noqa: F401
from transformers import BertForSequenceClassification, Trainer  # noqa: F401

import looseknit.cli.train
import looseknit.tasks.registry
import looseknit.training.train  # noqa: F401

gc.freeze()  # or a collection copies every page that a worker shares
