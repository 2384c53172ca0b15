"""The replay buffers of K seeds, in one tensor on the training device."""

from typing import Any

import torch
from torch import Tensor


class StackedReplayBuffer:
    """K ring buffers. Sampling has static shapes and stays on the device, so a CUDA graph can capture it."""

    def __init__(self, batch_type: type, storage: Tensor, field_sizes: list[int]) -> None:
        self.batch_type = batch_type
        self.storage = storage  # (capacity, K, width)
        self.field_sizes = field_sizes
        self.num_added = 0
        self.row_count = torch.zeros((), dtype=torch.int64, device=storage.device)  # len(self), on the device
        self.seed_indices = torch.arange(storage.shape[1], device=storage.device).unsqueeze(1)

    def __len__(self) -> int:
        return min(self.num_added, len(self.storage))

    def add(self, rows: Tensor) -> None:
        """Append rows of shape (steps, K, width)."""
        while len(rows):
            start = self.num_added % len(self.storage)
            count = min(len(rows), len(self.storage) - start)
            self.storage[start : start + count].copy_(rows[:count], non_blocking=True)
            self.num_added += count
            rows = rows[count:]
        self.row_count.fill_(len(self))

    def sample(self, batch_size: int) -> Any:
        """Return K * batch_size rows: an independent minibatch of each seed, in order."""
        seed_count = len(self.seed_indices)
        # torch.randint takes no tensor as its bound. The modulo bias is below 1e-12.
        indices = torch.randint(2**62, (seed_count, batch_size), device=self.storage.device) % self.row_count
        rows = self.storage.flatten(0, 1).index_select(0, (indices * seed_count + self.seed_indices).flatten())
        return self.batch_type(*rows.split(self.field_sizes, dim=1))

    def state_dict(self) -> dict[str, Any]:
        # from_numpy drops the unfilled rows, which torch.save of a slice would write.
        return {"rows": torch.from_numpy(self.storage[: len(self)].cpu().numpy()), "added": self.num_added}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.storage[: len(state["rows"])] = state["rows"]
        self.num_added = state["added"]
        self.row_count.fill_(len(self))


class SeedBufferView:
    """One seed's transitions, sampled on the CPU for the script's compute_diagnostics."""

    def __init__(self, buffer: StackedReplayBuffer, index: int) -> None:
        self.buffer = buffer
        self.index = index

    def sample(self, batch_size: int) -> Any:
        rows = self.buffer.storage[torch.randint(len(self.buffer), (batch_size,)), self.index].cpu()
        return self.buffer.batch_type(*rows.split(self.buffer.field_sizes, dim=1))
