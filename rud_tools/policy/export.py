"""The export command: write a policy as one ONNX file, from raw observations to unscaled actions."""

import contextlib
import io
import logging
import os
import warnings
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import onnxscript  # noqa: F401  (torch.onnx needs it, and would say so only halfway through)
import torch
import tyro
from torch import Tensor, nn

from rud_tools import ToolError
from rud_tools.policy import envs, spaces
from rud_tools.policy.loading import Policy, load
from rud_tools.runs import scripts
from rud_tools.runs.files import write_atomic

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads it on import, and would send usage data
import onnxruntime

VALIDATION_STEPS = 200  # of the real environment, on which the file is validated
# These are the oldest versions that torch.onnx writes, and so the most widely supported.
OPSET = 18
IR_VERSION = 8
TOLERANCE = 1e-4  # of an action's range


class OnnxablePolicy(nn.Module):
    """The actor, with the scripts' flattening of observations and rescaling of actions."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        box: Any = policy.action_space
        self.actor = policy.actor
        self.leaves = list(spaces.iter_leaf_spaces(policy.observation_space))
        self.low, self.high = (torch.tensor(end, dtype=torch.float64).flatten() for end in (box.low, box.high))
        self.shape = box.shape
        self.dtype = torch.tensor(box.low).dtype

    def flatten(self, *parts: Tensor) -> Tensor:
        columns = []
        for part, (_, space) in zip(parts, self.leaves, strict=True):
            if isinstance(space, gym.spaces.Discrete):
                part = part[:, None] == int(space.start) + torch.arange(int(space.n))
            columns.append(part.float().reshape(-1, gym.spaces.flatdim(space)))
        return torch.cat(columns, dim=1)

    def forward(self, *parts: Tensor) -> Tensor:
        fraction = (self.actor(self.flatten(*parts)).double() + 1) / 2
        action = torch.minimum(
            torch.maximum((1 - fraction) * self.low + fraction * self.high, self.low), self.high
        )
        return action.to(self.dtype).reshape(-1, *self.shape)


def export_policy(
    run_dir: tyro.conf.Positional[Path], out: Path, best: bool = False, script: Path | None = None
) -> None:
    """Write a run's policy as one ONNX file, and check it in onnxruntime on real observations.

    Args:
        run_dir: a run directory of any script
        out: the .onnx file to write
        best: take the policy of the best evaluation, not the latest
        script: the file with the run's code, if that is not installed; it is executed
    """
    if out.suffix.lower() != ".onnx":
        raise ToolError(f"--out must end in .onnx, not {out.name}.")
    envs.install_mujoco_warning_handler()
    path = out.absolute()  # now, because the environment may change the working directory
    policy = load(run_dir, best=best, script=script)
    exportable_policy = OnnxablePolicy(policy).eval()
    names = get_input_names(exportable_policy)
    parts, flat, actions = collect_validation_data(policy)
    if not torch.equal(exportable_policy.flatten(*map(torch.tensor, parts)), torch.tensor(flat)):
        raise ToolError(
            "this script's wrappers change observations in a way that export cannot express. "
            "Move that step into Actor.forward, or use rud_tools.policy.load."
        )
    model = convert_to_onnx(exportable_policy, parts, names)
    error = compute_max_error(model, dict(zip(names, parts, strict=True)), actions, exportable_policy)
    if not error <= TOLERANCE:
        raise ToolError(
            f"the ONNX actions differ from the policy's by {error:.2g} of their range, so no file was written. "
            "export cannot follow noise in Actor.forward, or a wrapper that treats actions in its own way."
        )
    write_atomic(path, model)
    print(f"Wrote {out}. On {len(actions)} real observations it is within {error:.1g} of the actions' range.")
    for name, array in [*zip(names, parts, strict=True), ("action", actions)]:
        shape = ", ".join(["batch", *map(str, array.shape[1:])])
        print(f"  {'output' if name == 'action' else 'input':7}{name}: {array.dtype} ({shape})")


def get_input_names(exportable_policy: OnnxablePolicy) -> list[str]:
    names = [spaces.format_path(path) for path, _ in exportable_policy.leaves]
    for name, (_, space) in zip(names, exportable_policy.leaves, strict=True):
        if not isinstance(space, gym.spaces.Box | gym.spaces.Discrete | gym.spaces.MultiBinary):
            raise ToolError(
                f"export cannot express {name}, which is a {type(space).__name__}. "
                "It takes a Box, a Discrete or a MultiBinary, and Dicts of them."
            )
        if [*names, "action"].count(name) > 1:
            raise ToolError(
                f"export cannot express the key {name}: another input, or the output, has that name."
            )
    return names


def collect_validation_data(policy: Policy) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    """Return the raw observations for each input, the flattened observations, and the environment's actions."""
    raw = []
    flat = []
    actions = []
    done = True
    envs.set_random_seed(0)
    env, base_env = policy.make_recorded_env(policy.args)
    with env, scripts.reraise_as_tool_error():
        for step in range(VALIDATION_STEPS):
            if done:
                obs, _ = env.reset(seed=step)
            leaves = spaces.iter_leaf_spaces(base_env.observation_space)
            raw.append(
                [
                    np.array(spaces.get_by_path(base_env.observation, path), space.dtype)
                    for path, space in leaves
                ]
            )
            flat.append(obs)
            steps = base_env.monitor.episode_stats["length"]
            obs, _, terminated, truncated, _ = env.step(envs.predict_action(policy.actor, obs))
            if base_env.monitor.episode_stats["length"] != steps + 1:
                raise ToolError("this script's wrappers repeat actions, which export cannot express.")
            actions.append(np.array(base_env.action))
            done = terminated or truncated
    return [np.stack(column) for column in zip(*raw, strict=True)], np.stack(flat), np.stack(actions)


def convert_to_onnx(exportable_policy: OnnxablePolicy, parts: list[np.ndarray], names: list[str]) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It lists the torchvision operators that it lacks.
    batch = torch.export.Dim("batch")
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
        try:
            program: Any = torch.onnx.export(
                exportable_policy,
                tuple(map(torch.tensor, parts)),
                input_names=names,
                output_names=["action"],
                dynamic_shapes=(tuple({0: batch} for _ in parts),),
                opset_version=OPSET,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise ToolError(f"torch.onnx cannot express this actor: {error.__cause__ or error}") from error
    model = program.model_proto
    model.ir_version = IR_VERSION
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with the local paths
    return model.SerializeToString()


def compute_max_error(
    model: bytes, inputs: dict[str, np.ndarray], actions: np.ndarray, exportable_policy: OnnxablePolicy
) -> float:
    """Return the maximum error as a fraction of the action range, for a full batch and for a batch of one."""
    ranges = (exportable_policy.high - exportable_policy.low).numpy().reshape(exportable_policy.shape)
    errors = []
    try:
        session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
        for size in (len(actions), 1):
            (found,) = session.run(["action"], {name: part[:size] for name, part in inputs.items()})
            errors.append(np.max(np.abs(found - actions[:size]) / np.where(ranges > 0, ranges, 1)))
    except Exception as error:  # onnxruntime's errors share no narrower class
        raise ToolError(f"onnxruntime cannot run this policy, so no file was written: {error}") from error
    return float(np.max(errors))
