"""A file of any length, sent over a link of its own with only a few pieces in memory."""

import math
import os
import threading
import time
from typing import IO

import numpy as np

from looseknit.cluster.cluster import Cluster
from looseknit.cluster.limits import SLOWEST_RATE
from looseknit.cluster.link import Link
from looseknit.cluster.message import Message
from looseknit.files.spool import spooling

_PIECE = 1 << 20
_WINDOW = 8
"""Pieces that may be sent before the first is acknowledged. A link would queue any number."""
_POLL = 0.005


def send_parcel(cluster: Cluster, peer: int, name: str, file: IO[bytes]) -> None:
    """Never waits. The file is sent from its start, and then closed."""
    link = cluster.link(peer, _PIECE, name)
    threading.Thread(target=_send, args=(link, file, _patience(cluster)), daemon=True).start()


def receive_parcel(cluster: Cluster, peer: int, name: str) -> IO[bytes]:
    """In a temporary file, which the caller closes."""
    link, left = cluster.link(peer, _PIECE, name), math.inf
    try:
        with cluster.roster.transferring(), spooling() as file:
            while left:
                message = link.receive(_patience(cluster))
                file.write(message.body.data)
                if (left := message.number) > (_WINDOW - 1) * _PIECE:  # no later one is waited for
                    link.send(Message.blank(0))
    finally:
        link.cut("has sent all that is wanted")
    return file


def _patience(cluster: Cluster) -> float:
    """For one piece, on a link that its sender may share between all the others."""
    return cluster.patience + len(cluster.roster.membership.present) * _PIECE / SLOWEST_RATE


def _send(link: Link, file: IO[bytes], patience: float) -> None:
    with file:
        length = file.seek(0, os.SEEK_END)
        file.seek(0)
        for start in range(0, max(length, 1), _PIECE):
            if start >= _WINDOW * _PIECE and not _acknowledged(link, patience):
                return
            piece = np.frombuffer(file.read(_PIECE), np.uint8)
            message = Message.blank(len(piece), number=length - start - len(piece))
            message.body[:] = piece
            link.send(message)


def _acknowledged(link: Link, patience: float) -> bool:
    """It polls, because `receive` would count as time that the training loop has waited."""
    deadline = time.monotonic() + patience
    while not link.fault and link.poll() is None:
        if time.monotonic() > deadline:
            link.give_up(f"took nothing for {patience:g} s")
        time.sleep(_POLL)
    return not link.fault
