"""CUDA graphs on a CPU. As with real ones, a capture runs the Python and no kernel, and a replay the reverse.

Tensors of float64, and DDPG's noise, stand for those on the CPU. All others stand for the GPU's.
"""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def find_tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def get_address(tensor):
    return tensor.untyped_storage().data_ptr()


class FakeCudaGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels, self.before = [], {}

    def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
        inputs = find_tensors([arguments, options])
        if inputs and not any(tensor.is_cuda for tensor in inputs):
            return operator(*arguments, **options or {})  # The CPU's work is done at once, and only once.
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        for tensor in inputs:
            self.before.setdefault(
                get_address(tensor), (tensor.untyped_storage(), tensor.untyped_storage().clone())
            )
        result = operator(*arguments, **options or {})
        new = [
            (i, x) for i, x in enumerate(find_tensors(result)) if get_address(x) not in map(get_address, inputs)
        ]
        for _, tensor in new:  # Until the first replay, its bytes are all ones: a NaN.
            self.before[get_address(tensor)] = (
                tensor.untyped_storage(),
                tensor.untyped_storage().clone().fill_(255),
            )
        if inputs or new:
            frozen = tree_map_only(torch.Tensor, self.freeze, (arguments, options or {}, new))
            self.kernels.append((operator, *frozen))
        return result

    @staticmethod
    def freeze(tensor):
        """A GPU's tensor is kept by its address, and a CPU's by its value."""
        return tensor.detach() if tensor.is_cuda else tensor.clone()

    @torch.no_grad()
    def replay(self):
        for operator, arguments, options, new in self.kernels:
            results = find_tensors(operator(*arguments, **options))
            for index, tensor in new:
                tensor.copy_(results[index])


@contextlib.contextmanager
def capture_graph(graph, stream):
    with torch.random.fork_rng([]), graph:
        yield
    for storage, before in graph.before.values():
        storage.copy_(before)


def install_fake_graphs(patch, script):
    """The script's runs then use graphs on the CPU, unless they have --no-cuda-graphs."""
    agents, start_training, update = [], script.Run.start_training, script.Agent.update

    def start(run, is_resuming):
        start_training(run, is_resuming)
        agents.append(run.agent)
        if run.args.cuda_graphs:
            run.exit_stack.callback(script.CudaGraphRunner(run.agent).close)

    def is_cuda(tensor):
        noise = [agent.noise.state for agent in agents if hasattr(agent, "noise")]
        return tensor.dtype != torch.float64 and not any(tensor is state for state in noise)

    def contiguous_update(agent, batch):
        """A graph's columns are contiguous, and a CPU's products may round otherwise on those that are not."""
        update(agent, type(batch)(*(column.contiguous() for column in batch)))

    patch.setattr(script.Agent, "update", contiguous_update)
    patch.setattr(script.Run, "start_training", start)
    patch.setitem(script.ORIGINAL_DEFINITIONS, "Agent.update", contiguous_update)
    patch.setattr(torch.Tensor, "is_cuda", property(is_cuda), raising=False)
    patch.setattr(torch.cuda, "CUDAGraph", FakeCudaGraph)
    patch.setattr(torch.cuda, "graph", capture_graph)
    patch.setattr(torch.cuda, "current_stream", lambda: None)
