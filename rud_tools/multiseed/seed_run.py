"""One seed of a stack: its configuration, its evaluations and its run directory."""

import contextlib
import io
from pathlib import Path
from types import ModuleType
from typing import Any

from rud_tools.multiseed.buffer import SeedBufferView


class SeedRun:
    """Writes an ordinary run directory. To the script's Evaluator, it also stands in for the environment."""

    def __init__(self, script: ModuleType, args: Any, run_dir: Path, seeds: list[int]) -> None:
        self.script = script
        self.args = args
        self.run_dir = run_dir
        self.config = script.build_run_config(args) | {"stacked_seeds": seeds}
        self.can_evaluate = True
        self.eval_episodes: list[dict[str, Any]] = []  # from the worker, for the next evaluation

    def create_evaluator(self, agent: Any, buffer: SeedBufferView, warning_recorder: Any) -> None:
        """`agent` is an ordinary one on the CPU, into which the stack copies this seed's weights."""
        self.agent = agent
        self.warning_recorder = warning_recorder
        self.evaluator = self.script.Evaluator(self.args, self, agent, buffer)

    def open_logger(self, step: int, exit_stack: contextlib.ExitStack) -> None:
        # Only the first seed's progress bar sees the terminal.
        is_first = self.args.seed == self.config["stacked_seeds"][0]
        with contextlib.nullcontext() if is_first else contextlib.redirect_stderr(io.StringIO()):
            self.logger = self.script.Logger(self.args, self.run_dir, step, exit_stack)

    def evaluate_policy(self, _actor: Any, _seeds: list[int]) -> list[dict[str, Any]]:
        return self.eval_episodes

    def record_episodes(self, episodes: list[dict[str, Any]]) -> None:
        self.evaluator.train_episodes += episodes
        for episode in episodes:
            self.logger.log_episode(episode)

    def state_dict(self, step: int, elapsed_seconds: float) -> dict[str, Any]:
        """Return this seed's checkpoint.pt. It has no buffer and no optimizer, but serves --init-from."""
        return self.config | {
            "step": step,
            "seconds": elapsed_seconds,
            "source_code": self.script.SCRIPT_SOURCE,
            "warnings": self.warning_recorder.messages,
            "evaluator": self.evaluator.state_dict(),
            "networks": self.agent.state_dict(),
            "attributes": {"update_count": self.agent.update_count},
            "buffer": {},
        }

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Restore the history, and return True unless the environment's behavior has changed."""
        self.script.inherit_config(state, self.config)
        self.warning_recorder.restore_warnings(state["warnings"])
        self.evaluator.load_state_dict(state["evaluator"])
        has_env_changed = self.script.do_probes_differ(state["env_probe"], self.config["env_probe"])
        if has_env_changed:
            self.evaluator.record_env_change()
        return not has_env_changed

    def write_files(self, state: dict[str, Any], with_checkpoint: bool) -> None:
        if with_checkpoint:
            self.script.save_state(self.run_dir / "checkpoint.pt", state)
        self.script.write_result_files(self.run_dir, {key: state[key] for key in self.config}, state)
