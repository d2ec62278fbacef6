"""Real SLURM on one machine, in namespaces that nothing outside can reach or outlive."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from support.workers import wait_until

_NODES = ["node1", "node2", "node3"]
_PROGRAMS = ["slurmctld", "slurmd", "sbatch", "unshare", "nsenter", "setpriv", "ip"]

_CONFIGURATION = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
MailProg=/bin/true
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/head.pid
SlurmctldLogFile={folder}/head.log
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
SlurmdLogFile={folder}/%n.log
GresTypes=gpu
NodeName=node[1-3] CPUs=32 Gres=gpu:2
PartitionName=requeuing Nodes=ALL PriorityTier=1 PreemptMode=REQUEUE Default=YES
PartitionName=graceful Nodes=ALL PriorityTier=1 PreemptMode=REQUEUE GraceTime=120
PartitionName=cancelling Nodes=ALL PriorityTier=1 PreemptMode=CANCEL GraceTime=120
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""
# SLURM hands out any device file as a GPU.
_GPUS = "Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n"

_BOOT = """
mount -t tmpfs none /run
mount --bind hosts /etc/hosts
hostname head
ip link set lo up
ip link add name switch type bridge
ip address add 10.78.0.100/24 dev switch
ip link set switch up
slurmctld -D &
for node in "$@"; do
    ip netns add $node
    ip link add name $node type veth peer name eth0 netns $node
    ip link set $node master switch up
    ip -n $node address add 10.78.0.${node#node}/24 dev eth0
    ip -n $node link set eth0 up
    ip -n $node link set lo up
    nsenter --net=/run/netns/$node unshare --uts sh -c "hostname $node; exec slurmd -D" &
done
touch booted
wait
"""


def why_there_is_no_slurm():
    if os.geteuid() != 0:
        return "needs root"
    if missing := [name for name in _PROGRAMS if not shutil.which(name)]:
        return f"needs {missing[0]}: apt-get install slurmctld slurmd slurm-client iproute2"
    if subprocess.run(["unshare", "-nmupf", "--mount-proc", "true"], check=False).returncode:
        return "needs the right to make namespaces"
    return ""


class Slurm:
    def __init__(self, folder, first_process, environment):
        self.folder, self._environment = folder, environment
        self._enter = ["nsenter", f"--target={first_process}", "-n", "-m", "-u", "-p"]

    def run(self, *command):
        line = [*self._enter, f"--wd={self.folder}", *map(str, command)]
        return subprocess.check_output(line, env=self._environment, text=True, timeout=60).strip()

    def submit(self, *arguments):
        return self.run("sbatch", "--parsable", "--output=%j.out", *arguments)

    def facts(self, job):
        return dict(re.findall(r"(\S+?)=(\S*)", self.run("scontrol", "show", "job", job)))

    def output(self, job):
        file = Path(self.facts(job)["StdOut"])
        return file.read_text() if file.exists() else ""

    def wait(self, job, condition):
        try:
            wait_until(condition, seconds=240, pause=0.5)
        except AssertionError as error:
            error.add_note(f"{self.facts(job)}\n{self.output(job)}")
            raise

    def await_rest(self, job):
        """Returns the state in which it has stopped running, and how often it was requeued."""
        self.wait(job, lambda: self.facts(job)["JobState"] not in ("RUNNING", "COMPLETING"))
        facts = self.facts(job)
        return facts["JobState"], int(facts["Restarts"])

    def hurry(self, job):
        """SLURM holds a requeued job back for two minutes, and fails one that returns at once."""
        self.run("scontrol", "update", f"JobId={job}", "StartTime=now+3")

    def cut_power(self, node):
        """SLURM would take minutes to notice, so it is told."""
        self.run("ip", "link", "set", node, "down")
        self.run("sh", "-c", f"kill -KILL $(ip netns pids {node})")
        self.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=power")


@contextlib.contextmanager
def running_slurm(folder):
    (folder / "slurm.conf").write_text(_CONFIGURATION.format(folder=folder))
    (folder / "gres.conf").write_text(_GPUS)
    hosts = [f"10.78.0.{node.removeprefix('node')} {node}\n" for node in _NODES]
    (folder / "hosts").write_text("".join(["127.0.0.1 localhost\n10.78.0.100 head\n", *hosts]))
    environment = {name: text for name, text in os.environ.items() if "SLURM" not in name} | {
        "SLURM_CONF": str(folder / "slurm.conf"),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    boot = ["setpriv", "--pdeathsig=KILL"]  # also if pytest is killed
    boot += [
        "unshare",
        "-nmupf",
        "--mount-proc",
        "--kill-child",
        "bash",
        "-ec",
        _BOOT,
        "-",
        *_NODES,
    ]
    with (
        (folder / "boot.log").open("w") as log,
        subprocess.Popen(boot, cwd=folder, env=environment, stdout=log, stderr=log) as machine,
    ):
        try:
            wait_until((folder / "booted").exists)
            first = Path(f"/proc/{machine.pid}/task/{machine.pid}/children").read_text().strip()
            slurm = Slurm(folder, first, environment)
            wait_until(lambda: slurm.run("sinfo", "--noheader", "--format=%T") == "idle", pause=0.5)
            yield slurm
        finally:
            machine.kill()
