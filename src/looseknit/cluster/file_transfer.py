"""A file of any length, sent over a link of its own with only a few pieces in memory."""

import math
import os
from typing import IO

import numpy as np

from looseknit.cluster.group import Group
from looseknit.cluster.runtime import Runtime
from looseknit.cluster.transport.link import Link
from looseknit.cluster.transport.message import Message
from looseknit.files.spool import spooling

_PIECE = (1 << 20) - 64  # with its header: pinned memory is rounded up to a power of two
_WINDOW = 8
"""Pieces that may be sent before the first is acknowledged. A link would queue any number."""


def send_file(group: Group, peer: int, name: str, file: IO[bytes]) -> None:
    """Never waits. The file is sent from its start, and then closed."""
    link = group.link(peer, f"{name} to {peer}")  # two may be sending each other one
    group.runtime.spawn(lambda: _send(link, file, group.runtime, group.limits.patience))


def receive_file(group: Group, peer: int, name: str) -> IO[bytes]:
    """In a temporary file, which the caller closes."""
    link, left = group.link(peer, f"{name} to {group.id}"), math.inf
    try:
        with group.working(), spooling() as file:
            while left:
                message = link.receive()
                file.write(message.body.data)
                if (left := message.number) > (_WINDOW - 1) * _PIECE:  # no later one is waited for
                    link.send(Message.blank(0))
    finally:
        link.close()
    return file


def _send(link: Link, file: IO[bytes], runtime: Runtime, seconds: float) -> None:
    """It goes on until the link is cut, as it is when either end leaves."""
    with file:
        length = file.seek(0, os.SEEK_END)
        file.seek(0)
        for start in range(0, max(length, 1), _PIECE):
            while start >= _WINDOW * _PIECE and not link.fault and link.poll() is None:
                runtime.wait(lambda: link.has_mail() or link.fault, seconds)
            if link.fault:
                return
            piece = np.frombuffer(file.read(_PIECE), np.uint8)
            message = Message.blank(len(piece), number=length - start - len(piece))
            message.body[:] = piece
            link.send(message)
