"""Where a job listens. Names and interfaces are stand-ins, and nothing is sent."""

import socket

import pytest

from looseknit import UsageError
from looseknit.cluster import addresses
from looseknit.cluster.addresses import coordinator_address, listen, reachable_address

PUBLIC, OTHER_PUBLIC = "93.184.0.1", "93.184.0.2"
NAMES = {"both": [PUBLIC, "10.8.0.1"], "open": [PUBLIC], "debian": ["127.0.1.1"]}
NAMES["localhost"] = ["::1", "127.0.0.1"]


@pytest.fixture(autouse=True)
def interfaces(monkeypatch):
    def look_up(host, *_, **__):
        return [(0, 0, 0, "", (address, 0)) for address in NAMES.get(host, [host])]

    own = {"lo": ["127.0.0.1"], "eth0": [PUBLIC], "wg0": ["10.8.0.1"], "docker0": ["172.17.0.1"]}
    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(addresses, "_interfaces", lambda: own)
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    return own


@pytest.mark.parametrize(
    ("host", "address"),
    [
        ("localhost", "127.0.0.1"),
        ("both", "10.8.0.1"),
        ("debian", "10.8.0.1"),
        ("100.64.0.7", "100.64.0.7"),
        ("fd00::1", "fd00::1"),
    ],
)
def test_a_host_stands_for_one_private_address(host, address):
    assert coordinator_address(host) == address


@pytest.mark.parametrize("host", [PUBLIC, f"::ffff:{PUBLIC}", "2a00::1", "open", "0.0.0.0", "::"])
def test_an_address_open_to_strangers_is_refused(host):
    with pytest.raises(UsageError, match="private"):
        coordinator_address(host)


def test_a_network_behind_a_firewall_can_be_trusted(monkeypatch):
    monkeypatch.setenv("LOOSEKNIT_TRUSTED_NETWORKS", "2a00::/16,93.184.0.0/24")
    assert coordinator_address("open") == PUBLIC


def test_a_name_that_could_be_on_two_networks_is_refused(interfaces):
    interfaces["wlan0"] = ["192.168.1.5"]
    with pytest.raises(UsageError, match=r"one of 10\.8\.0\.1, 192\.168\.1\.5"):
        coordinator_address("debian")


def test_links_stay_private_whoever_holds_the_store(monkeypatch):
    assert reachable_address(PUBLIC, [PUBLIC, PUBLIC]) == "127.0.0.1"
    with pytest.raises(UsageError, match="internet"):
        reachable_address(PUBLIC, [PUBLIC, OTHER_PUBLIC])
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth0")
    assert reachable_address("127.0.0.1", ["127.0.0.1"] * 2) == "127.0.0.1"
    with pytest.raises(UsageError, match="internet"):
        reachable_address("10.8.0.1", ["10.8.0.1", "10.8.0.2"])


def test_the_store_listens_on_its_address_alone(monkeypatch):
    monkeypatch.undo()
    with listen(coordinator_address("localhost"), 0) as listener:
        assert listener.getsockname()[0] == "127.0.0.1"
