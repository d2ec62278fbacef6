import pytest

from looseknit import UsageError
from looseknit.cluster.placement import Placement, find_placement

BY_HAND = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "a", "MASTER_PORT": "9"}
TORCHRUN = {"TORCHELASTIC_RUN_ID": "a", "LOCAL_WORLD_SIZE": "2"}
SRUN = {
    "SLURM_PROCID": "5",
    "SLURM_LOCALID": "1",
    "SLURM_NTASKS": "16",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_JOB_ID": "123",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "gpu[07-09,12],other3",
    "ENVIRONMENT": "BATCH",
}


@pytest.mark.parametrize(
    ("environ", "placement"),
    [
        ({}, None),
        (BY_HAND, Placement(0, 2, 0, "a", 9, hosts_store=True)),
        (
            BY_HAND | {"TORCHELASTIC_USE_AGENT_STORE": "True"},
            Placement(0, 2, 0, "a", 9, False, True),
        ),
        (SRUN, Placement(5, 8, 1, "gpu07", 20123, hosts_store=False)),
        (BY_HAND | TORCHRUN, Placement(0, 2, 0, "127.0.0.1", 9, hosts_store=True)),
        (SRUN | {"SLURM_STEP_NODELIST": "a-[07]"}, Placement(5, 8, 1, "127.0.0.1", 20123, False)),
        (SRUN | {"SLURM_STEP_NODELIST": "a[1-2]"}, Placement(5, 8, 1, "a1", 20123, False)),
        (SRUN | BY_HAND, Placement(0, 2, 0, "a", 9, hosts_store=True)),
        (SRUN | {"SLURM_STEP_NUM_TASKS": "1"}, None),
        (SRUN | {"SLURM_STEP_ID": "4294967290"}, None),  # salloc's shell
        (SRUN | {"SLURM_PTY_PORT": "4000"}, None),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "ENVIRONMENT": "BATCH"}, None),
    ],
)
def test_a_worker_finds_its_place(environ, placement):
    assert find_placement(environ) == placement


@pytest.mark.parametrize(
    ("change", "words"),
    [({"MASTER_ADDR": ""}, "MASTER_ADDR"), ({"RANK": "2"}, "from 0"), ({"RANK": "x"}, "RANK is")],
)
def test_a_broken_environment_is_named(change, words):
    with pytest.raises(UsageError, match=words):
        find_placement(BY_HAND | change)
