"""One of the aggregators in an ordinary Flower app. Only the strategy differs from FedAvg's.

The pyproject.toml beside it points Flower at `server` and `client`. docs/flower.md has the
commands that run it.
"""

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from common.aggregators import NNM, TrimmedMean
from fl import RobustStrategy

server = ServerApp()  # a statement each, or `flwr run` does not find them
client = ClientApp()


@server.main()
def main(grid, context):
    strategy = RobustStrategy(
        TrimmedMean(f=1),
        pre=[NNM()],
        fraction_evaluate=0,
        min_available_nodes=context.run_config.get("nodes", 3),
    )
    initial = ArrayRecord(torch.nn.Linear(3, 1).state_dict())
    result = strategy.start(grid, initial, num_rounds=context.run_config.get("rounds", 8))
    context.state["model"] = result.arrays
    print("Learned weights:", *(f"{w:.3f}" for w in result.arrays["weight"].numpy()[0]))


@client.train()
def train(message, context):
    """Fits y = x1 + x2 + x3. Node 0 lies about its targets and its size."""
    lies = context.node_config["partition-id"] == 0
    model = torch.nn.Linear(3, 1)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    inputs = torch.randn(64, 3)
    targets = inputs.sum(1, keepdim=True) * (-100 if lies else 1)
    loss = torch.nn.functional.mse_loss(model(inputs), targets)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.3).step()
    reply = {
        "arrays": ArrayRecord(model.state_dict()),
        "metrics": MetricRecord({"num-examples": 10**12 if lies else 64, "loss": loss.item()}),
    }
    return Message(RecordDict(reply), reply_to=message)
