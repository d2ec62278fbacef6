"""Messages arrive once and in order, whatever happens to the packets."""

import random
import socket
import threading

import numpy as np
import pytest
from support.workers import wait_until

from looseknit.cluster.runtime import ThreadRuntime
from looseknit.cluster.transport.channel import ANSWER, PROBE, Channel, Packet
from looseknit.cluster.transport.stream import InStream, OutStream
from looseknit.cluster.transport.tcp import TcpTransport
from looseknit.cluster.transport.window import Window


def allocate(size):
    return np.empty(size, np.uint8)


@pytest.mark.parametrize("seed", range(20))
def test_lost_repeated_and_late_packets_change_no_message(seed):
    chance, ends, wire = random.Random(seed), [Channel(allocate), Channel(allocate)], []
    sent, received = [[], []], [[], []]

    def carry(end, data, now):
        packet = Packet.parse(memoryview(b"".join(data)))
        received[end] += [(key, bytes(body)) for key, body in ends[end].receive(packet)]
        if packet.flags & PROBE:
            wire.append((1 - end, ends[end].answer(packet)))
        if packet.flags & ANSWER:
            ends[end].note_answer(packet, now)

    for tick in range(2000):
        end, now = chance.randrange(2), tick / 1000
        if tick < 60:
            lane, size = chance.randrange(2), chance.choice([1, 15, 16, 17, 5000, 100_000])
            sent[1 - end].append((lane, chance.randbytes(size)))
            ends[end].outgoing[lane].write(lane, memoryview(sent[1 - end][-1][1]))
        wire += [(1 - end, packet) for packet, _ in ends[end].packets(now)]
        wire.append((1 - end, ends[end].probe(now, behind_data=True)))
        while wire and chance.random() < 0.9:
            packet = wire.pop(chance.randrange(len(wire)) if chance.random() < 0.05 else 0)
            for _ in range(chance.choices([0, 1, 2], [1, 8, 1])[0]):
                carry(*packet, now)
    for end in range(2):
        assert sorted(received[end], key=lambda m: m[0]) == sorted(sent[end], key=lambda m: m[0])
        assert ends[end].is_empty


def test_a_discarded_message_is_dropped_whole_or_not_at_all():
    outgoing, incoming = OutStream(), InStream(allocate)
    for key, text in [(1, b"begun"), (1, b"dropped"), (2, b"kept")]:
        outgoing.write(key, memoryview(text))
    data = b"".join(outgoing.take(18))
    outgoing.discard({1})
    data += b"".join(outgoing.take(1000))
    assert [bytes(body) for _, body in incoming.read(0, memoryview(data))] == [b"begun", b"kept"]


@pytest.mark.parametrize(("rate", "trip"), [(3e4, 0.001), (1e6, 0.08), (1e8, 0.08)])
def test_the_window_fills_the_path_and_queues_little(rate, trip):
    window, sizes = Window(), []
    window.update(trip, 0)
    for _ in range(400):
        window.was_full = True
        window.update(max(trip, window.size / rate), window.packet_size)
        sizes.append(window.size)
    assert min(sizes[200:]) >= rate * trip
    assert max(sizes[200:]) / rate < trip + 0.6


class Endpoint:
    def __init__(self):
        self.runtime, self.packets, self.resets, self.ended = ThreadRuntime(), [], [], []
        self.transport = TcpTransport("127.0.0.1", self.runtime.loop)
        self.address, self.on_reset, self.on_end = (
            self.transport.address,
            self.resets.append,
            self.ended.append,
        )
        self.do(self.transport.start, self)

    def on_packet(self, sender, packet):
        self.packets.append((sender, bytes(packet)))

    def do(self, function, *arguments):
        done = threading.Event()
        self.runtime.call(lambda: (function(*arguments), done.set()))
        assert done.wait(30)

    def close(self):
        if not self.runtime.loop.is_closed():
            self.do(self.transport.close)
            self.runtime.close()


@pytest.fixture
def pair():
    ends = Endpoint(), Endpoint()
    yield ends
    for end in ends:
        end.close()


def test_packets_of_any_size_cross_tcp_whole(pair):
    one, other = pair
    packets = [random.Random(0).randbytes(n) for n in (1, 65_531, 65_533, 3, 1 << 20, 70_000, 2)]
    for packet in packets:
        one.do(one.transport.send, other.address, [packet[:1], packet[1:]])
    wait_until(lambda: len(other.packets) == len(packets))
    assert other.packets == [(one.address, packet) for packet in packets]


def test_an_end_is_noticed_unasked(pair):
    one, other = pair
    one.do(one.transport.send, other.address, [b"a"])
    wait_until(lambda: other.packets)
    one.close()
    wait_until(lambda: other.ended)
    assert set(other.ended) == {one.address}


def test_a_refusal_from_another_host_is_no_proof_of_an_end(pair):
    with socket.socket() as closed:
        closed.bind(("127.0.0.2", 0))
        pair[0].do(pair[0].transport.send, f"a@127.0.0.2:{closed.getsockname()[1]}", [b"a"])
        wait_until(lambda: not any(p.attempts for p in pair[0].transport._outgoing.values()))
    assert pair[0].ended == []


@pytest.mark.parametrize("words", [b"GET / HTTP/1.1\r\n\r\n", b"\x05\0\0\0a b 0"])
def test_a_stranger_is_hung_up_on(pair, words):
    with socket.create_connection(("127.0.0.1", int(pair[0].address.split(":")[1])), 30) as call:
        call.sendall(words + b"\x01\0\0\0a")
        assert call.recv(1) == b""
    assert pair[0].packets == pair[0].ended == []
