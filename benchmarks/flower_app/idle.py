"""A Flower app whose clients send the weights straight back. It writes when each round ended."""

import json
import time
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

client = ClientApp()
server = ServerApp()


@client.train()
def train(message, context):
    content = {"arrays": message.content["arrays"], "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(content), reply_to=message)


@server.main()
def main(grid, context):
    config, ends = context.run_config, []
    arrays = [np.random.rand(size).astype(np.float32) for size in map(int, config["sizes"].split())]
    FedAvg(fraction_evaluate=0, min_train_nodes=3, min_available_nodes=3).start(
        grid,
        ArrayRecord(arrays),
        num_rounds=config["rounds"],
        evaluate_fn=lambda round, arrays: ends.append(time.monotonic()),
    )
    Path(config["times"]).write_text(json.dumps(ends[1:]))
