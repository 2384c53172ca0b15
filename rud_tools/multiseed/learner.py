"""The updates of a stack: the script's own Agent.update, eagerly or as CUDA graphs.

The CUDA code of this package has not run on a GPU.
"""

import gc
from types import ModuleType
from typing import Any

import torch

from rud_tools.multiseed.buffer import StackedReplayBuffer
from rud_tools.multiseed.networks import get_param_groups

MAX_QUEUED_UPDATES = 50  # With more in the queue, the CUDA driver busy-waits and occupies a worker's core.


class Learner:
    """Updates the stacked agent. On a GPU, one graph includes the actor's update, and one does not."""

    def __init__(self, script: ModuleType, agent: Any, buffer: StackedReplayBuffer) -> None:
        self.script = script
        self.agent = agent
        self.buffer = buffer
        self.device = buffer.storage.device
        self.policy_frequency = getattr(agent.args, "policy_frequency", 1)
        self.use_graphs = buffer.storage.is_cuda and agent.args.cuda_graphs
        # Both are indexed by whether the update includes the actor.
        self.warmed_up_kinds: set[bool] = set()
        self.graphs: dict[bool, torch.cuda.CUDAGraph] = {}

    def run_updates(self, count: int) -> bool:
        """Run `count` updates, and return True if the actor has changed."""
        actor_version = self.agent.update_count // self.policy_frequency
        for index in range(1, count + 1):
            self.run_update()
            if index % MAX_QUEUED_UPDATES == 0:
                self.synchronize_device()
        return self.agent.update_count // self.policy_frequency != actor_version

    def run_update(self) -> None:
        includes_actor = (self.agent.update_count + 1) % self.policy_frequency == 0
        # An optimizer allocates its state in its first step, which must precede the capture.
        if not self.use_graphs or includes_actor not in self.warmed_up_kinds:
            self.warmed_up_kinds.add(includes_actor)
            self.agent.update(self.buffer.sample(self.agent.args.batch_size))
            return
        if includes_actor in self.graphs:
            self.agent.update_count += 1
        else:
            self.graphs[includes_actor] = self.capture_graph()  # Its Python increments update_count.
        self.graphs[includes_actor].replay()

    def capture_graph(self) -> torch.cuda.CUDAGraph:
        gc.collect()  # Freeing any other graph during the capture would invalidate it.
        graph = torch.cuda.CUDAGraph()
        for group in get_param_groups(self.agent):
            group["capturable"] = True
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            self.agent.update(self.buffer.sample(self.agent.args.batch_size))
        for group in get_param_groups(self.agent):
            group["capturable"] = False
        return graph

    def synchronize_device(self) -> None:
        if self.device.type == "cuda":
            event = torch.cuda.Event(blocking=True)  # sleeps, so that a worker can have the core
            event.record()
            event.synchronize()

    def state_dict(self) -> dict[str, Any]:
        return {
            "networks": self.agent.state_dict(),
            "attributes": self.script.get_attribute_state(self.agent),
            "buffer": self.buffer.state_dict(),
            "rng_state": self.script.get_rng_state(),
            "cuda_rng_state": [torch.cuda.get_rng_state()] if self.device.type == "cuda" else [],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.script.set_attribute_state(self.agent, state["attributes"])
        self.agent.load_state_dict(state["networks"])
        self.buffer.load_state_dict(state["buffer"])
        self.script.set_rng_state(state["rng_state"])
        if self.device.type == "cuda":
            torch.cuda.set_rng_state_all([rng_state.clone() for rng_state in state["cuda_rng_state"]])
