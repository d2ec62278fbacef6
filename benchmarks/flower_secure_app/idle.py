"""As flower_app, with SecAgg+. Flower has that only for its older kind of client and strategy."""

import json
import time
from pathlib import Path

import numpy as np
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import ServerApp


class Idle(NumPyClient):
    def fit(self, parameters, config):
        return parameters, 1, {}


client = ClientApp(client_fn=lambda context: Idle().to_client(), mods=[secaggplus_mod])
server = ServerApp()


@server.main()
def main(grid, context):
    config, ends = context.run_config, []
    arrays = [np.random.rand(size).astype(np.float32) for size in map(int, config["sizes"].split())]
    strategy = FedAvg(
        fraction_evaluate=0,
        min_fit_clients=3,
        min_available_clients=3,
        initial_parameters=ndarrays_to_parameters(arrays),
        evaluate_fn=lambda *_: ends.append(time.monotonic()),
    )
    rounds = ServerConfig(num_rounds=config["rounds"])
    workflow = DefaultWorkflow(SecAggPlusWorkflow(num_shares=3, reconstruction_threshold=2))
    workflow(grid, LegacyContext(context, rounds, strategy))
    Path(config["times"]).write_text(json.dumps(ends[1:]))
