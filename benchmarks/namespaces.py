"""Several hosts on one machine: network namespaces on a bridge, with slow links. Needs root."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Network:
    hosts: list[str]

    def address(self, index: int) -> str:
        return f"10.77.0.{index + 1}"

    def command(self, index: int, command: Sequence[str]) -> list[str]:
        return ["ip", "netns", "exec", self.hosts[index], *command]

    def bytes_sent(self) -> int:
        """By all hosts so far, with every header, as their interfaces count it."""
        links = [json.loads(_run(f"ip -n {host} -s -j link show eth0"))[0] for host in self.hosts]
        return sum(link["stats64"]["tx"]["bytes"] for link in links)


@contextlib.contextmanager
def slow_network(size: int, mbit: float | None = None, delay_ms: int = 0) -> Iterator[Network]:
    """Each host has `mbit` each way (None: unshaped), and is `delay_ms` from every other."""
    hub = f"looseknit{os.getpid()}"
    network = Network([f"{hub}-{index}" for index in range(size)])
    with contextlib.ExitStack() as stack:
        for name in [hub, *network.hosts]:
            _run(f"ip netns add {name}")
            stack.callback(_run, f"ip netns del {name}")
            _run(f"ip -n {name} link set lo up")
        _run(f"ip -n {hub} link add hub up type bridge")
        for index, host in enumerate(network.hosts):
            port = f"port{index}"
            _run(f"ip -n {hub} link add {port} up type veth peer name eth0 netns {host}")
            _run(f"ip -n {host} address add {network.address(index)}/24 dev eth0")
            _run(f"ip -n {host} link set eth0 up")
            if mbit:
                shaping = f"root tbf rate {mbit}mbit burst 128kb latency 50ms"
                _run(f"tc -n {hub} qdisc replace dev {port} {shaping}")
                _run(f"tc -n {host} qdisc replace dev eth0 {shaping}")
            if delay_ms:  # a packet crosses two hosts' wires
                port = stack.enter_context(_delayed(hub, port, delay_ms / 2))
            _run(f"ip -n {hub} link set {port} master hub")
        yield network


@contextlib.contextmanager
def _delayed(hub: str, port: str, delay_ms: float) -> Iterator[str]:
    """The far end of a slow wire from `port`. Uses VDE, as not every kernel has netem."""
    near, far, bridge = f"{port}a", f"{port}b", f"{port}br"
    _run(f"ip -n {hub} link add {bridge} up type bridge")
    for tap in (near, far):
        _run(f"ip -n {hub} tuntap add {tap} mode tap")
        _run(f"ip -n {hub} link set {tap} up")
    for device in (port, near):
        _run(f"ip -n {hub} link set {device} master {bridge}")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        for command in (
            f"vde_switch --hub --tap {near} --sock {folder}/switch",
            f"wirefilter -v {folder}/switch:tap://{far} -d {delay_ms}",
        ):
            process = subprocess.Popen(
                ["ip", "netns", "exec", hub, *command.split()],
                stdin=subprocess.PIPE,  # both exit when their input ends
                stdout=subprocess.DEVNULL,
            )
            stack.enter_context(process)
            stack.callback(process.send_signal, signal.SIGKILL)
            time.sleep(0.3)
        yield far


def _run(command: str) -> str:
    return subprocess.run(command.split(), check=True, stdout=subprocess.PIPE, text=True).stdout
