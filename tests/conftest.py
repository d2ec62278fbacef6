import os
import tempfile
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"
# Commands find `sitecustomize` there, and the fork server, which ignores sys.path, finds `support`.
os.environ["PYTHONPATH"] = str(Path(__file__).parent)

import pytest
import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtestloop(session):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ["LOOSEKNIT_CACHE"] = cache
        if "PYTEST_XDIST_WORKER" in os.environ:  # a whole run, which has imported nearly all
            from support.workers import fork_the_server

            capture = session.config.pluginmanager.getplugin("capturemanager")
            capture.resume_global_capture()  # the server's workers write where it does
            fork_the_server()
            capture.suspend_global_capture()
        return (yield)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param
