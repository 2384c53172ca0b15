"""The training loop of a stack, with its evaluations and its checkpoint."""

import contextlib
import dataclasses
import os
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from rud_tools.multiseed import STACK_CHECKPOINT_NAME
from rud_tools.multiseed.buffer import SeedBufferView, StackedReplayBuffer
from rud_tools.multiseed.learner import Learner
from rud_tools.multiseed.networks import copy_seed_weights, stack_agents
from rud_tools.multiseed.saved_runs import load_saved_stack
from rud_tools.multiseed.seed_run import SeedRun
from rud_tools.multiseed.workers import WorkerPool

CPU = torch.device("cpu")
BYTES_PER_WORKER = 50e6  # A worker shares the rest of its memory with the learner.


def train_stack(
    script: ModuleType,
    args: Any,
    run_dirs: dict[int, Path],
    on_iteration: Callable[[int, Any], None] | None = None,
) -> None:
    """Start or resume a stack. `run_dirs` is indexed by seed, and `on_iteration` gets the step and agent."""
    with contextlib.ExitStack() as exit_stack:
        stack = Stack(script, args, run_dirs, exit_stack)
        if stack.start_or_resume():
            while stack.step < args.total_timesteps and not stack.signal_handler.received_signum:
                stack.run_iteration()
                if on_iteration:
                    on_iteration(stack.step, stack.learner.agent)
            stack.save_checkpoint()


class Stack:
    """Trains K seeds with one stacked agent, and schedules their logging, evaluations and checkpoints."""

    def __init__(
        self, script: ModuleType, args: Any, run_dirs: dict[int, Path], exit_stack: contextlib.ExitStack
    ) -> None:
        self.script = script
        self.args = args
        self.exit_stack = exit_stack
        self.seeds = sorted(run_dirs)
        self.runs = [
            SeedRun(script, dataclasses.replace(args, seed=seed), run_dirs[seed].absolute(), self.seeds)
            for seed in self.seeds
        ]
        self.checkpoint_path = self.runs[0].run_dir / STACK_CHECKPOINT_NAME
        self.step = 0
        self.elapsed_seconds = 0.0
        self.checkpoint_step: int | None = None
        self.is_started = False

        self.signal_handler = script.SignalHandler()
        self.warning_recorder = script.WarningRecorder()
        exit_stack.push(self.handle_exit)
        self.signal_handler.install(exit_stack)
        self.warning_recorder.install(exit_stack)

    def start_or_resume(self) -> bool:
        """Create the workers and the learner, and load any checkpoint. Return False if nothing is to do."""
        self.start_workers()
        for run in self.runs:
            self.script.lock_run_dir(run.run_dir, self.exit_stack)
        saved = load_saved_stack(self.script, self.runs)
        if saved:
            self.check_env_compatible(saved["runs"])
            if self.script.is_complete(saved["runs"][0], self.args.total_timesteps):
                print(f"Seeds {self.seeds} are already at step {saved['runs'][0]['step']}: nothing to do.")
                for run, state in zip(self.runs, saved["runs"], strict=True):
                    if "evaluator" in state:
                        run.write_files(state, with_checkpoint=True)
                return False

        self.create_learner(is_resuming=bool(saved))
        if saved:
            self.load_state_dict(saved)
        self.start_training(is_resuming=bool(saved))
        return True

    def create_agent(self, run: SeedRun, device: torch.device) -> Any:
        """Return an agent with the initial weights that the script gives to this seed."""
        with self.script.fork_rng(self.script.derive_seed(run.args.seed, "training")):
            return self.script.Agent(run.args, self.obs_dim, self.action_dim, device)

    def start_workers(self) -> None:
        with contextlib.chdir("."), self.script.ResumableEnv(self.args, self.args.seed) as env:
            self.obs_dim: int = env.obs_dim
            self.action_dim: int = env.action_dim
            env_metadata = env.get_metadata()
        for run in self.runs:
            run.config |= env_metadata | {"device": None, "route": None}

        self.field_sizes = [self.obs_dim, self.action_dim, 1, self.obs_dim, 1]
        capacity = min(self.args.buffer_size, self.args.total_timesteps)
        self.buffer_shape = (capacity, len(self.runs), sum(self.field_sizes))
        actor = self.create_agent(self.runs[0], CPU).actor
        self.check_memory(sum(param.nbytes for param in actor.parameters()))
        self.workers = WorkerPool(self.script, [run.args for run in self.runs], actor)
        self.workers.start(self.exit_stack)

    def check_memory(self, actor_bytes: int) -> None:
        """A GPU's buffers count too, because a checkpoint copies them to the host."""
        capacity, seed_count, width = self.buffer_shape
        # Each seed has about 40 network-sized tensors: targets, gradients, moments and evaluation's copies.
        required_bytes = seed_count * (4 * capacity * width + 40 * actor_bytes + BYTES_PER_WORKER)
        total_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if required_bytes > total_bytes:
            raise self.script.RunError(
                f"{seed_count} seeds with {capacity:,} transitions each need {required_bytes / 1e9:,.1f} GB of "
                f"memory, and there are {total_bytes / 1e9:,.1f}. Stack fewer --seeds, or lower --buffer-size."
            )

    def check_env_compatible(self, saved_runs: list[dict[str, Any]]) -> None:
        probes = self.workers.map_workers("probe_env", [(bool(state["env_probe"]),) for state in saved_runs])
        for run, state, probe in zip(self.runs, saved_runs, probes, strict=True):
            run.config["env_probe"] = probe
            self.script.check_env_compatible(state, run.config, self.args.allow_env_change)

    def create_learner(self, is_resuming: bool) -> None:
        script = self.script
        device = script.select_device(self.args)
        device_config = script.configure_torch(self.args, device, self.exit_stack)
        self.exit_stack.enter_context(script.fork_rng(script.derive_seed(0, "stacked updates", *self.seeds)))
        with script.reraise_as_run_error(
            f"cannot allocate the buffers of {len(self.runs)} seeds. Stack fewer."
        ):
            storage = torch.empty(self.buffer_shape, device=device)
        buffer = StackedReplayBuffer(script.Batch, storage, self.field_sizes)

        agents = []
        for index, run in enumerate(self.runs):
            run.config |= device_config
            agent = self.create_agent(run, CPU)
            if self.args.init_from and not is_resuming:
                source_dir = Path(run.config["working_folder"], self.args.init_from)
                run.config["source"] = script.load_pretrained_weights(agent, source_dir, run.config["spaces"])
            run.create_evaluator(agent, SeedBufferView(buffer, index), self.workers.warning_recorders[index])
            agents.append(self.create_agent(run, device))
            agents[-1].load_state_dict(agent.state_dict())

        self.learner = Learner(script, stack_agents(agents), buffer)
        self.actor_weights = self.learner.agent.actor.state_dict()
        self.exit_stack.callback(self.learner.graphs.clear)
        if device.type == "cuda":
            self.workers.pin_weights(self.exit_stack)

    def start_training(self, is_resuming: bool) -> None:
        processor = "GPU" if self.learner.device.type == "cuda" else "CPU"
        line = f"seeds {self.seeds} in {self.runs[0].run_dir.parent} at step {self.step} on the {processor}"
        print("Resuming" if is_resuming else "Starting", line, flush=True)
        if self.args.total_timesteps <= self.args.learning_starts:
            warnings.warn(
                "no update will happen: --total-timesteps is not above --learning-starts.", stacklevel=1
            )
        for run in self.runs:
            run.write_files(self.get_run_state(run), with_checkpoint=False)
            run.open_logger(self.step, self.exit_stack)
        self.is_started = True
        if not is_resuming:
            probes = self.workers.call_workers("probe_env", bool(self.args.eval_episodes))
            for run, probe in zip(self.runs, probes, strict=True):
                run.config["env_probe"] = probe

        self.send_weights()
        self.start_time = time.monotonic() - self.elapsed_seconds
        self.last_checkpoint_time = time.monotonic()
        self.evaluate_seeds()
        self.signal_handler.defer_next_signal = True

    def send_weights(self) -> None:
        self.workers.send_weights(self.actor_weights)
        self.learner.synchronize_device()

    def run_iteration(self) -> None:
        """Collect one block for every seed, update, and then log, evaluate and save as scheduled."""
        args = self.args
        block_length = getattr(args, "fixed_frames", 1)
        start = self.step
        stop = min((start // block_length + 1) * block_length, args.total_timesteps)

        blocks = []
        results = self.workers.call_workers("collect_transitions", start, stop)
        for run, (rows, episodes, can_evaluate) in zip(self.runs, results, strict=True):
            blocks.append(np.frombuffer(rows, np.float32).reshape(stop - start, -1))
            run.can_evaluate = can_evaluate
            run.record_episodes(episodes)
        self.learner.buffer.add(torch.from_numpy(np.stack(blocks, axis=1)))

        # If only the critics were updated, the workers need not wait for the GPU.
        if self.learner.run_updates(stop - max(start, args.learning_starts)):
            self.send_weights()
        self.step = stop
        self.elapsed_seconds = time.monotonic() - self.start_time

        self.runs[0].logger.progress_bar.update(stop - start)
        if stop == args.total_timesteps or stop // 1000 > start // 1000:
            for run in self.runs:
                run.logger.log_scalars("charts", {"SPS": stop / self.elapsed_seconds}, stop)
        if not self.signal_handler.received_signum:  # Otherwise the resumed stack does the evaluation.
            self.evaluate_seeds()
        interval_elapsed = time.monotonic() - self.last_checkpoint_time >= args.checkpoint_seconds
        if interval_elapsed and stop < args.total_timesteps:
            self.save_checkpoint()

    def evaluate_seeds(self) -> None:
        """Evaluate the seeds that are due. In a nondeterministic environment, those may differ."""
        due_runs = [run for run in self.runs if run.evaluator.should_evaluate(self.step)]
        if not due_runs:
            return
        self.copy_weights_to_runs()
        seeds = [(run.evaluator.get_episode_seeds(self.step) if run in due_runs else [],) for run in self.runs]
        results = self.workers.map_workers("evaluate_policy", seeds)
        for run, (episodes, can_evaluate) in zip(self.runs, results, strict=True):
            run.eval_episodes = episodes
            run.can_evaluate = can_evaluate
        for run in due_runs:
            run.logger.log_evaluation(run.evaluator.evaluate_agent(self.step, self.elapsed_seconds))

        if self.step == 0:  # Results without a checkpoint could not be resumed.
            self.save_checkpoint()
        for run in due_runs:
            run.write_files(self.get_run_state(run), with_checkpoint=False)
            tqdm.write(f"seed {run.args.seed:<4} {run.evaluator.format_last_evaluation()}")
        sys.stdout.flush()

    def copy_weights_to_runs(self) -> None:
        """Give each seed's ordinary agent its current weights, and check that training has not diverged."""
        for index, run in enumerate(self.runs):
            copy_seed_weights(self.learner.agent, index, run.agent)
            with self.script.reraise_as_run_error(f"seed {run.args.seed}, at step {self.step}:"):
                self.script.check_agent_finite(run.agent)
        self.script.check_agent_finite(self.learner.agent)

    def get_run_state(self, run: SeedRun) -> dict[str, Any]:
        for message in self.warning_recorder.messages:  # These apply to every seed, and have been printed.
            if message not in run.warning_recorder.messages:
                run.warning_recorder.messages.append(message)
        return run.state_dict(self.step, self.elapsed_seconds)

    def save_checkpoint(self) -> None:
        self.copy_weights_to_runs()
        state = self.state_dict()
        for run in self.runs:
            run.logger.writer.flush()
        self.script.save_state(self.checkpoint_path, state)
        self.checkpoint_step = self.step
        for run, run_state in zip(self.runs, state["runs"], strict=True):
            self.script.save_state(run.run_dir / "checkpoint.pt", run_state)
        self.last_checkpoint_time = time.monotonic()

    def state_dict(self) -> dict[str, Any]:
        return {
            "format": self.script.FORMAT_VERSION,
            "workers": self.workers.call_workers("state_dict"),
            "runs": [self.get_run_state(run) for run in self.runs],
            "learner": self.learner.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["runs"][0]["step"]
        self.checkpoint_step = self.step
        self.elapsed_seconds = state["runs"][0]["seconds"]
        self.learner.load_state_dict(state["learner"])

        worker_arguments = []
        for run, run_state, worker_state in zip(self.runs, state["runs"], state["workers"], strict=True):
            is_same_env = run.load_state_dict(run_state)
            worker_arguments.append((worker_state, is_same_env))
        results = self.workers.map_workers("load_state_dict", worker_arguments)
        for run, can_evaluate in zip(self.runs, results, strict=True):
            run.can_evaluate = can_evaluate

    def handle_exit(self, _exc_type: object, error: BaseException | None, _traceback: object) -> None:
        """Record a failure in every run directory, and pass on a signal."""
        if isinstance(error, Exception) and self.is_started and not self.signal_handler.has_interrupted:
            for run in self.runs:
                text = self.script.record_failure(run.run_dir, error, self.checkpoint_step)
            # The signal will end the process before `error` is printed.
            if self.signal_handler.received_signum:
                with contextlib.suppress(OSError):
                    print(f"error: {text}", file=sys.stderr, flush=True)
        self.signal_handler.resend_signal()
