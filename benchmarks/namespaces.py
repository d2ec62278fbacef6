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
def slow_network(
    size: int, mbit: float | None = None, delay_ms: int = 0, servers: int = 0
) -> Iterator[Network]:
    """Each host has `mbit` each way (None: any rate), and is `delay_ms` from every other.

    Any `servers` come after them, at any rate. Then `delay_ms` is from a host to a server.
    """
    hub = f"looseknit{os.getpid()}"
    network = Network([f"{hub}-{index}" for index in range(size + servers)])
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
            if mbit and index < size:
                shaping = f"root tbf rate {mbit}mbit burst 128kb latency 50ms"
                _run(f"tc -n {hub} qdisc replace dev {port} {shaping}")
                _run(f"tc -n {host} qdisc replace dev eth0 {shaping}")
            if delay_ms and index < size:  # each wire costs CPU time, so a server has none
                port = stack.enter_context(_delayed(hub, port, delay_ms / (1 if servers else 2)))
            _run(f"ip -n {hub} link set {port} master hub")
        yield network


@contextlib.contextmanager
def behind_nat(network: Network, index: int, reachable: Sequence[str]) -> Iterator[str]:
    """A namespace for which that host is a home router. It drops what it does not remember."""
    router, home = network.hosts[index], f"{network.hosts[index]}-home"
    rules = f"""table ip home {{
        chain out {{ type nat hook postrouting priority 100; oifname "eth0" masquerade; }}
        chain in {{ type filter hook input priority 0; policy drop; }}
        chain through {{ type filter hook forward priority 0; policy drop;
            ct state established accept
            iifname "lan" ip daddr {{ {", ".join(reachable)} }} tcp flags syn accept
        }}
    }}"""
    _run(f"ip netns add {home}")
    try:
        _run(f"ip -n {router} link add lan up type veth peer name eth0 netns {home}")
        _run(f"ip -n {router} address add 192.168.0.1/24 dev lan")
        for command in (
            "address add 192.168.0.2/24 dev eth0",
            "link set eth0 up",
            "link set lo up",
        ):
            _run(f"ip -n {home} {command}")
        _run(f"ip -n {home} route add default via 192.168.0.1")
        _run(f"ip netns exec {router} sysctl -q net.ipv4.ip_forward=1")
        subprocess.run(network.command(index, ["nft", "-f", "-"]), input=rules.encode(), check=True)
        yield home
    finally:
        _run(f"ip netns del {home}")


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
                stderr=subprocess.DEVNULL,
            )
            stack.enter_context(process)
            stack.callback(process.send_signal, signal.SIGKILL)
            time.sleep(0.3)
        yield far


def _run(command: str) -> str:
    return subprocess.run(command.split(), check=True, stdout=subprocess.PIPE, text=True).stdout
