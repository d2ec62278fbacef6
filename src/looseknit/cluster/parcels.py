"""Bytes of any length, sent over a link of their own."""

import numpy as np

from looseknit.cluster.cluster import Cluster
from looseknit.cluster.message import Message

_PIECE = 1 << 20


def send_parcel(cluster: Cluster, peer: int, name: str, data: bytes) -> None:
    """Never waits."""
    link, array = cluster.link(peer, _PIECE, name), np.frombuffer(data, np.uint8)
    for start in range(0, max(len(data), 1), _PIECE):
        piece = array[start : start + _PIECE]
        message = Message.blank(len(piece), number=len(data))
        message.body[:] = piece
        link.send(message)


def receive_parcel(cluster: Cluster, peer: int, name: str) -> bytes:
    link, pieces, length = cluster.link(peer, _PIECE, name), [], 0
    while True:
        message = link.receive()
        cluster.roster.own.work += 1
        pieces.append(message.body)
        length += len(message.body)
        if length >= message.number:
            link.cut("has sent it all")
            return b"".join(piece.data for piece in pieces)
