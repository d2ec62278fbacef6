import io
import random

import torch
from support.workers import run_workers

from looseknit.cluster import parcels
from looseknit.cluster.cluster import join_cluster
from looseknit.cluster.limits import Limits

PIECE = 16
WINDOW = parcels._WINDOW * PIECE
CONTENTS = [random.Random(0).randbytes(n) for n in (0, 1, PIECE, WINDOW, WINDOW + 1, 3 * WINDOW)]


def pass_parcels(rank):
    parcels._PIECE, received = PIECE, []
    with join_cluster(torch.device("cpu"), Limits()) as cluster:
        cluster.assemble()
        for index, content in enumerate(CONTENTS):
            if rank == 0:
                parcels.send_parcel(cluster, 1, f"parcel{index}", io.BytesIO(content))
            else:
                with parcels.receive_parcel(cluster, 0, f"parcel{index}") as file:
                    file.seek(0)
                    received.append(file.read())
        cluster.roster.meet(None)
    return received


def test_a_file_of_any_length_arrives_whole():
    assert run_workers(2, pass_parcels)[1] == CONTENTS
