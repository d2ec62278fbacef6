import os
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"
# Commands find `sitecustomize` there, and the fork server, which ignores sys.path, finds `support`.
os.environ["PYTHONPATH"] = str(Path(__file__).parent)

import pytest
import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["LOOSEKNIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param
