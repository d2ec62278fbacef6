"""`distribute`, and the job that it returns."""

from looseknit.job.distribute import distribute
from looseknit.job.job import Job
from looseknit.job.push_sum import push_sum

__all__ = ["Job", "distribute", "push_sum"]
