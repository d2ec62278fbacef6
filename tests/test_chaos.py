"""A few of the schedules of benchmarks/chaos.py."""

import os
import shutil
import sys

import chaos
import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc")
@pytest.mark.parametrize("seed", [0])
def test_faults_leave_no_hang_no_process_and_something_that_loads(tmp_path, seed):
    _, struck = chaos.play(seed, os.geteuid() == 0 and bool(shutil.which("ip")), tmp_path)
    assert struck
