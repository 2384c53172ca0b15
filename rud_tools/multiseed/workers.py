"""The worker processes of a stack. Each steps the environment of one seed."""

import contextlib
import mmap
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import traceback
import warnings
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rud_td3_parallel_continuous import WorkerPool as ParallelWorkerPool


class BehaviorPolicy:
    """The script's Actor on given weights. It runs the same kernels, without the overhead of nn.Module."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        params = list(weights.values())
        layers = [(weight.T, bias) for weight, bias in zip(params[::2], params[1::2], strict=True)]
        *self.hidden_layers, self.output_layer = layers

    def __call__(self, obs: Tensor) -> Tensor:
        features = obs
        for weight, bias in self.hidden_layers:
            features = torch.addmm(bias, features, weight).relu_()
        weight, bias = self.output_layer
        return torch.addmm(bias, features, weight).tanh_()


class Worker:
    """One seed's environment and behavior policy. The policy's weights are in shared memory."""

    def __init__(self, script: ModuleType, args: Any, weights: dict[str, Tensor]) -> None:
        self.script = script
        self.args = args
        self.behavior_policy = BehaviorPolicy(weights)
        self.exit_stack = contextlib.ExitStack()

    def create_env(self) -> None:
        self.env = self.exit_stack.enter_context(self.script.ResumableEnv(self.args, self.args.seed))
        self.exit_stack.enter_context(self.script.fork_rng(self.script.derive_seed(self.args.seed, "training")))
        self.agent = self.script.Agent(self.args, self.env.obs_dim, self.env.action_dim, torch.device("cpu"))
        self.noise = getattr(self.agent, "noise", None)  # DDPG's Ornstein-Uhlenbeck process

    def collect_transitions(self, start: int, stop: int) -> tuple[bytes, list[dict[str, Any]], bool]:
        """Return the block's rows in the layout of ReplayBuffer, its completed episodes, and can_evaluate."""
        env = self.env
        rows = []
        obs = env.last_obs
        for step in range(start, stop):
            if env.needs_reset:
                obs, _ = env.reset()
                if self.noise:
                    self.noise.reset()
            if step < self.args.learning_starts:
                action = self.agent.sample_random_action()
            else:
                action = self.agent.explore(self.behavior_policy, obs)
            next_obs, reward, terminated, _truncated, _ = env.step(action)
            rows.append(np.concatenate([obs, action, [reward], next_obs, [not terminated]], dtype=np.float32))
            obs = next_obs

        completed_episodes = env.completed_episodes
        env.completed_episodes = []
        return b"".join(row.tobytes() for row in rows), completed_episodes, env.can_evaluate

    def evaluate_policy(self, seeds: list[int]) -> tuple[list[dict[str, Any]], bool]:
        episodes = self.env.evaluate_policy(self.behavior_policy, seeds) if seeds else []
        return episodes, self.env.can_evaluate

    def probe_env(self, should_probe: bool) -> list[float] | None:
        return self.env.probe_env() if should_probe else None

    def state_dict(self) -> dict[str, Any]:
        return {
            "env": self.env.state_dict(),
            "noise": self.noise.state_dict() if self.noise else {},
            "rng_state": self.script.get_rng_state(),
        }

    def load_state_dict(self, state: dict[str, Any], replay: bool) -> bool:
        self.env.load_state_dict(state["env"], replay)
        if self.noise:
            self.noise.load_state_dict(state["noise"])
        self.script.set_rng_state(state["rng_state"])
        return self.env.can_evaluate

    def handle_request(self, method_name: str, arguments: tuple) -> tuple[Any, str]:
        """Call a method, and return its result and the text of its error."""
        try:
            return getattr(self, method_name)(*arguments), ""
        except Exception as error:
            step = self.env.step_count if hasattr(self, "env") else 0
            cause = str(error) if isinstance(error, self.script.RunError) else traceback.format_exc().rstrip()
            return None, f"seed {self.args.seed}, at step {step}: {cause}"


def run_worker(worker: Worker, connection: Connection, parent_connections: list[Connection]) -> None:
    """Handle requests until the connection closes or the watchdog sends SIGUSR1."""
    for parent_connection in parent_connections:  # fork copied them, and they would keep the pipes open.
        parent_connection.close()
    for signum in (signal.SIGINT, signal.SIGTERM):  # These reach every process, and the learner handles them.
        signal.signal(signum, lambda *_: None)
    signal.signal(signal.SIGUSR1, lambda *_: sys.exit())
    torch.set_num_threads(1)
    warning_messages: list[str] = []
    warnings.showwarning = lambda message, *_args, **_kwargs: warning_messages.append(str(message))

    with worker.exit_stack, contextlib.suppress(EOFError, ConnectionError):
        try:
            while True:  # Plain pickle is used, because Connection.send would move tensors to shared memory.
                result, error = worker.handle_request(*pickle.loads(connection.recv_bytes()))
                connection.send_bytes(pickle.dumps((result, error, warning_messages)))
                warning_messages.clear()
        finally:
            signal.signal(signal.SIGUSR1, lambda *_: None)  # Nothing may interrupt env.close().


def allocate_shared_tensor(shape: tuple[int, ...]) -> Tensor:
    """Return a tensor that forked processes share. Unlike share_memory_(), it is not limited by /dev/shm."""
    return torch.frombuffer(mmap.mmap(-1, 4 * int(np.prod(shape))), dtype=torch.float32).view(shape)


class WorkerPool:
    """The learner's side of the workers. Start it before CUDA is initialized, because it forks."""

    def __init__(self, script: ModuleType, seed_args: list[Any], actor: nn.Module) -> None:
        self.script = script
        self.seed_args = seed_args
        self.weights = {
            name: allocate_shared_tensor((len(seed_args), *weight.shape))
            for name, weight in actor.state_dict().items()
        }
        self.connections: list[Connection] = []
        self.processes: list[multiprocessing.process.BaseProcess] = []
        self.warning_recorders = [script.WarningRecorder() for _ in seed_args]

    def start(self, exit_stack: contextlib.ExitStack) -> None:
        context = multiprocessing.get_context("fork")
        for index, args in enumerate(self.seed_args):
            parent_connection, child_connection = context.Pipe()
            self.connections.append(exit_stack.enter_context(parent_connection))
            worker = Worker(self.script, args, {name: weight[index] for name, weight in self.weights.items()})
            process = context.Process(target=run_worker, args=(worker, child_connection, self.connections))
            process.start()
            child_connection.close()
            self.processes.append(process)

        # The watchdog ends the workers when its input closes, even if this process is killed.
        self.watchdog_process: Any = subprocess.Popen(
            ["sh", "-c", ParallelWorkerPool.WATCHDOG_COMMAND],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,
        )
        exit_stack.callback(self.close)
        print(*(process.pid for process in self.processes), file=self.watchdog_process.stdin, flush=True)
        self.call_workers("create_env")

    def close(self) -> None:
        self.watchdog_process.stdin.close()
        for process in self.processes:
            process.join()
        os.killpg(self.watchdog_process.pid, signal.SIGKILL)
        self.watchdog_process.wait()

    def pin_weights(self, exit_stack: contextlib.ExitStack) -> None:
        """Page-lock the shared weights, so that copies from the GPU are fast and asynchronous."""
        runtime = torch.cuda.cudart()
        for weight in self.weights.values():
            torch.cuda.check_error(runtime.cudaHostRegister(weight.data_ptr(), weight.nbytes, 0))
            exit_stack.callback(runtime.cudaHostUnregister, weight.data_ptr())

    def send_weights(self, actor_weights: dict[str, Tensor]) -> None:
        """Start to copy the stacked actor's weights. The caller must synchronize the device."""
        for name, weight in actor_weights.items():
            self.weights[name].copy_(weight, non_blocking=True)

    def call_workers(self, method_name: str, *arguments: Any) -> list[Any]:
        return self.map_workers(method_name, [arguments] * len(self.connections))

    def map_workers(self, method_name: str, worker_arguments: list[tuple]) -> list[Any]:
        """Call a method of all workers in parallel, each with its own arguments, and return the results."""
        results = []
        try:
            for index, arguments in enumerate(worker_arguments):
                self.connections[index].send_bytes(pickle.dumps((method_name, arguments)))
            for index, connection in enumerate(self.connections):
                result, error, warning_messages = pickle.loads(connection.recv_bytes())
                for message in warning_messages:
                    self.warning_recorders[index].record_warning(message)
                if error:
                    raise self.script.RunError(error)
                results.append(result)
        except (EOFError, ConnectionError) as connection_error:
            raise self.script.RunError(
                f"the worker process of seed {self.seed_args[index].seed} died. "
                "The same command resumes from the last checkpoint."
            ) from connection_error
        return results
