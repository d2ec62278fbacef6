"""One worker of `network_faults.py` and of `hub_faults.py`.

Once the file `repaired` exists, each worker pushes a weight of its own up. So a worker whose copy
of that weight rises has mixed with it, or with one that has, since the repair.
"""

import json
import sys
import time
from pathlib import Path

import torch

import looseknit

STEP_SECONDS = 0.05


def main() -> None:
    place, timeout = Path(sys.argv[1]), float(sys.argv[2])
    model = torch.nn.ParameterList([torch.zeros(4), torch.zeros(200, 200)])
    optimizer, steps = torch.optim.SGD(model.parameters(), 0.01), []
    with looseknit.distribute(model, optimizer, timeout=timeout) as job:
        rank = job.rank
        (place / f"began{rank}").touch()
        while not (place / "end").exists():
            time.sleep(STEP_SECONDS)
            model[0].grad = -100 * torch.eye(4)[rank] * (place / "repaired").exists()
            model[1].grad = torch.randn(200, 200)
            optimizer.step()
            steps.append([time.time(), (model[0] > 0.1).tolist()])
    checksum = float(sum(parameter.detach().double().abs().sum() for parameter in model))
    (place / f"result{rank}").write_text(json.dumps({"steps": steps, "checksum": checksum}))


if __name__ == "__main__":
    main()
