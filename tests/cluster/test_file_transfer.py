import io
import random

import torch
from support.workers import run_workers

from looseknit.cluster import file_transfer
from looseknit.cluster.group import join_group
from looseknit.cluster.limits import Limits

PIECE = 16
WINDOW = file_transfer._WINDOW * PIECE
CONTENTS = [random.Random(0).randbytes(n) for n in (0, 1, PIECE, WINDOW, WINDOW + 1, 3 * WINDOW)]


def pass_files(rank):
    file_transfer._PIECE, received = PIECE, []
    with join_group(torch.device("cpu"), Limits()) as group:
        for index, content in enumerate(CONTENTS):
            file_transfer.send_file(group, 1 - rank, f"file{index}", io.BytesIO(content))
            with file_transfer.receive_file(group, 1 - rank, f"file{index}") as file:
                file.seek(0)
                received.append(file.read())
        group.barrier(None)
    return received


def test_a_file_of_any_length_arrives_whole_while_another_goes_the_other_way():
    assert run_workers(2, pass_files) == [CONTENTS] * 2
