"""Stacking the networks of K agents, so that one call of the script's Agent.update trains them all."""

from typing import Any

import torch
from torch import Tensor, nn


class StackedLinear(nn.Module):
    """K linear layers as one batched matmul. Layer k applies to rows k * N to (k + 1) * N of the batch.

    Between hidden layers, activations keep the shape (K, features, N). That lets the ReLU work in place, which
    autograd could do on a (K * N, features) view only by copying it.
    """

    def __init__(self, layers: list[nn.Linear], is_hidden: bool) -> None:
        super().__init__()
        self.is_hidden = is_hidden
        # The first layer's Parameter objects are reused, so the first agent's optimizers step the whole stack.
        self.weight = layers[0].weight
        self.bias = layers[0].bias
        # The weight has the shape (K, out_features, in_features), and the bias (K, out_features).
        self.weight.data = torch.stack([layer.weight.data for layer in layers])
        self.bias.data = torch.stack([layer.bias.data for layer in layers])

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.dim() == 2:
            inputs = inputs.unflatten(0, (len(self.weight), -1)).mT
        outputs = torch.bmm(self.weight, inputs).add_(self.bias.unsqueeze(2))
        return outputs if self.is_hidden else outputs.mT.flatten(0, 1)


def get_param_groups(agent: nn.Module) -> list[dict[str, Any]]:
    optimizers = [value for value in vars(agent).values() if isinstance(value, torch.optim.Optimizer)]
    return [group for optimizer in optimizers for group in optimizer.param_groups]


def stack_agents(agents: list[Any]) -> Any:
    """Turn the first agent into one whose update on K * N rows equals the K agents' separate updates."""
    stacked_agent = agents[0]
    for parent_name, parent in list(stacked_agent.named_modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.Linear):
                layers = [agent.get_submodule(f"{parent_name}.{name}") for agent in agents]
                is_hidden = isinstance(parent, nn.Sequential) and child is not parent[-1]
                setattr(parent, name, StackedLinear(layers, is_hidden))

    # A loss is a mean over K * N rows, so each seed's gradient is K times too small. Adam's step is invariant
    # to that factor if eps and weight_decay are divided by it too.
    for group in get_param_groups(stacked_agent):
        group["eps"] /= len(agents)
        group["weight_decay"] /= len(agents)
    return stacked_agent


@torch.no_grad()
def copy_seed_weights(stacked_agent: Any, index: int, agent: Any) -> None:
    """Copy the parameters and the update count of seed number `index` into an ordinary agent."""
    for param, stacked_param in zip(agent.parameters(), stacked_agent.parameters(), strict=True):
        param.copy_(stacked_param[index])
    agent.update_count = stacked_agent.update_count
