"""Converting the contents of older formats of the run directory to the current format."""

import ast
import collections
import hashlib
import math
import random
import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from rud_tools.runs import scripts

NETWORK_RENAMES = {
    r"critic\.first\.": "critic.qf1.",
    r"critic\.second\.": "critic.qf2.",
    r"critic\.features\.": "critic.obs_layer.",
    r"^return_moments\.": "return_rms.",
    r"^noisy_actor\.": "perturbed_actor.",
    r"^normaliser\.": "obs_normalizer.",
    r"^sigma$": "param_noise_std",
}
ENV_STATE_RENAMES = {
    "frames": "step_count",
    "started": "episode_count",
    "replays": "is_deterministic",
    "may_lend": "can_evaluate",
    "over": "needs_reset",
    "obs": "last_obs",
    "actions": "episode_actions",
    "earned": "episode_return",
}
UNSAVED = object()  # stands for a constant, which format 2 left out
SEQUENCES = {"list": list, "tuple": tuple, "set": set}
MAPPINGS = {"OrderedDict": collections.OrderedDict, "Counter": collections.Counter}


def convert_v4_to_v5(old: dict[str, Any], agent: nn.Module) -> dict[str, Any]:
    """Convert the state of a checkpoint. `agent` is a new one, which has the current names of the networks."""
    network_keys = agent.state_dict().keys()
    attributes = {
        "update_count" if name == "updates" else name: value for name, value in old["attributes"].items()
    }
    constants = {name: value for name, value in vars(agent).items() if name in ("action_dim", "losses")}
    numpy_state, python_state, torch_state = old["generators"]
    return {
        "step": old["step"],
        "seconds": old["seconds"],
        "warnings": old["warnings"],
        "evaluator": {
            "eval_history": old["rows"],
            "train_episodes": old["training_scores"],
            "latest_policy": old["policies"]["policy.pt"],
            "best_policy": old["policies"]["best.pt"],
            "best_return": max(row.get("return_mean", -math.inf) for row in old["rows"]),
            "previous_networks": rename_network_keys(old["previous"], network_keys),
        },
        "networks": rename_network_keys(old["networks"], network_keys),
        "attributes": constants | attributes,  # Format 1 did not save the constants.
        "buffer": old["buffer"],
        "env": convert_env_state_v4(old["episodes"]),
        "rng_state": {"numpy": numpy_state, "python": python_state, "torch": bytes(torch_state)},
        "cuda_rng_state": old["gpu_generator"],
    }


def rename_network_keys(tensors: dict[str, Tensor], current_keys: Collection[str]) -> dict[str, Tensor]:
    """Apply NETWORK_RENAMES, except to keys that a fork has kept."""
    renamed = {}
    for key, tensor in tensors.items():
        current_key = key
        for pattern, replacement in {} if key in current_keys else NETWORK_RENAMES.items():
            current_key = re.sub(pattern, replacement, current_key)
        renamed[current_key] = tensor
    return renamed


def convert_env_state_v4(old: dict[str, Any]) -> dict[str, Any]:
    state = {ENV_STATE_RENAMES.get(key, key): value for key, value in old.items()}
    if "workers" in state:
        state["workers"] = [convert_env_state_v4(worker) for worker in state["workers"]]
    return state


def hash_env(env: gym.Env, env_id: str, format_version: int) -> str | None:
    """Return the hash that a run of `format_version` records for `env`, which a script's make_env returned."""
    infrastructure = scripts.import_main_script()
    wrappers = infrastructure.get_wrapper_chain(env)
    monitor = next(wrapper for wrapper in wrappers if type(wrapper).__name__ in ("Monitor", "Referee"))
    base_env = monitor.env
    classes = {cls for wrapper in infrastructure.get_wrapper_chain(base_env) for cls in type(wrapper).__mro__}
    if format_version == 3:
        return hash_env_v3(classes)
    if format_version == 4:
        return hash_env_v4(classes, gym.spec(base_env.unwrapped.spec.id), env_id)
    return sys.modules[type(monitor).__module__].get_env_metadata(base_env, env_id)["environment"]


def hash_env_v4(classes: set[type], spec: gym.envs.registration.EnvSpec, env_id: str) -> str:
    """Hash the registration, and the files outside installed packages that define the environment."""
    parts = [repr([spec.entry_point, spec.kwargs, spec.max_episode_steps, spec.additional_wrappers])]
    module_names = {cls.__module__ for cls in classes}.union(env_id.split(":")[:-1])
    module_names.add(getattr(spec.entry_point, "__module__", str(spec.entry_point).partition(":")[0]))
    for name in module_names:
        file = getattr(sys.modules.get(name), "__file__", None) or ""
        if file.endswith(".py") and not re.search(r"-packages/|/python3\.\d", file):
            parts.append(scripts.import_main_script().normalize_source(Path(file).read_bytes()))
    return scripts.hash_text(re.sub(r" at 0x\w+|<class [^>]*\.", "", repr(sorted(parts))))


def convert_v3_to_v4(old: dict[str, Any]) -> dict[str, Any]:
    """Convert the state of a checkpoint from format 3 to format 4."""
    state = {name: old[name] for name in ("step", "seconds", "training_scores", "networks", "attributes")}
    results = old["results"]
    episodes = old["episodes"]
    for episode in episodes.get("workers", [episodes]):
        episode["earned"] = episode.pop("return")
    previous = {name: tensor for name, tensor in old["networks"].items() if "." in name}
    for name in previous:
        previous[name] = old["diagnostics"].get(f"previous_{name}", previous[name])
    numpy, python, on_cpu, on_gpu = old["generators"]
    return state | {
        "rows": results["rows"],
        "policies": {"policy.pt": results["policy"], "best.pt": results["best"]},
        "warnings": [f"{line}\n" for line in old["warnings"]],
        "previous": previous,
        "buffer": old["buffer"] or {},
        "episodes": episodes,
        "generators": [numpy, python, on_cpu.tolist()],
        "gpu_generator": on_gpu,
    }


def hash_env_v3(classes: set[type]) -> str | None:
    """Hash the classes outside installed packages, with the definitions that they use from their own files."""
    code = set()
    for cls in classes:
        file = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
        if file.endswith(".py") and "-packages/" not in file and cls.__module__ not in sys.stdlib_module_names:
            definitions = collections.defaultdict(list)
            for statement in parse_statements(Path(file).read_bytes()):
                for name in re.findall(r"(?m)^(?:class |def )(\w+)|^(\w+)(?:: .*)? = ", statement):
                    definitions["".join(name)].append(statement)
            names = [cls.__qualname__.split(".")[0]]
            for name in names:
                for statement in definitions.pop(name, []):
                    code.add(statement)
                    names += re.findall(r"\w+", statement)
    return hashlib.sha256(repr(sorted(code)).encode()).hexdigest() if code else None


def parse_statements(source: bytes) -> list[str]:
    return [ast.unparse(node) for node in scripts.import_main_script().parse_without_docstrings(source).body]


def convert_v1_v2_to_v3(old: dict[str, Any], agent: Any, latest: dict[str, Tensor] | None) -> dict[str, Any]:
    """Convert the state of a checkpoint. `agent` is a new one, and `latest` the last evaluation's policy."""
    optimizers = {name: part for name, part in vars(agent).items() if isinstance(part, torch.optim.Optimizer)}
    owners = {name: name.partition(".")[0] for name in old["tensors"]}
    diagnostics = {name: old["tensors"][name] for name in owners if owners[name] == "previous_critic"}
    networks = {
        name: old["tensors"][name] for name in owners if owners[name] not in [*optimizers, "previous_critic"]
    }

    if old["format"] == 1:
        attributes = {name: convert_optimizer_state_v1(old, name, part) for name, part in optimizers.items()}
        attributes["updates"] = old["updates"]
        obs_dim = len(old["episode"]["obs"])
        action_dim = old["episode"]["actions"].shape[1]
        buffer = {"added": old["step"], "widths": [obs_dim, action_dim, 1, obs_dim, 1]}
        numpy_state = np.random.RandomState(old["step"]).get_state()  # It saved only PyTorch's generator.
        generators = (old["generator"], numpy_state, random.Random(old["step"]).getstate())
    else:
        held = deserialize_v2(old["held"], {})
        own = {"updates", *vars(agent)} - vars(nn.Module()).keys()
        attributes = {name: part for name, part in held["agent"].items() if name in own and part is not UNSAVED}
        buffer = {name: part for name, part in (held["buffer"] or {}).items() if part is not UNSAVED}
        generators = old["generators"]

    episode = old["episode"]
    return {
        "step": old["step"],
        "seconds": old["seconds"],
        "results": convert_results(old, networks, latest),
        "warnings": [],
        "training_scores": [
            {"return": total, "success": success} for total, success in episode.get("ended", [])
        ],
        "networks": networks,
        "attributes": attributes,
        "diagnostics": diagnostics,
        "buffer": None if old.get("buffer") is None else buffer | {"rows": old["buffer"]},
        "episodes": {
            **{name: episode.get(name) for name in ("frames", "started", "actions", "obs", "return")},
            **{"replays": True, "may_lend": True, "over": False},
        },
        "generators": [[np.asarray(part).tolist() for part in generators[1]], generators[2], generators[0], []],
    }


def convert_results(
    old: dict[str, Any], networks: dict[str, Tensor], latest: dict[str, Tensor] | None
) -> dict[str, Any]:
    """Convert the history and the policies. Format 1 has a best policy only if that is its latest."""
    rows = old["evaluations"]
    actor = {name.removeprefix("actor."): networks[name] for name in networks if name.startswith("actor.")}
    if rows[-1]["step"] == old["step"]:
        latest = actor
    best_row = max(rows, key=lambda row: row.get("return_mean", -math.inf))
    latest_is_best = best_row is rows[-1] and "return_mean" in best_row
    best = old.get("best") or (latest if latest_is_best else None)
    return {"rows": rows, "policy": latest or actor, "best": best or {}}


def convert_optimizer_state_v1(old: dict[str, Any], name: str, optimizer: torch.optim.Optimizer) -> Any:
    """Convert Adam's state. PPO's has PyTorch's layout; the others have a step, first and second moments."""
    moments = old.get(name, {})
    flat = [tensor for key, tensor in old["tensors"].items() if key.startswith(f"{name}.")]
    count = len(flat) // 2
    for index in range(count):
        moments[index] = {
            "step": flat[0].clone(),
            "exp_avg": flat[1 + index],
            "exp_avg_sq": flat[1 + count + index],
        }
    return optimizer.state_dict() | {"state": moments}


def deserialize_v2(packed: tuple[str, Any, int], seen: dict[int, Any]) -> Any:
    """Rebuild a value that format 2 stored as (kind, contents, id). An object becomes a dict."""
    kind, contents, identity = packed
    if kind == "plain":
        return contents
    if kind == "known":
        return seen.get(identity, UNSAVED)
    value: Any
    if kind in ("array", "scalar"):
        value = contents.numpy() if kind == "array" else contents.numpy()[()]
    elif isinstance(contents, Tensor):
        value = contents
    elif kind in ("state_dict", "get_state", "getstate"):
        value = deserialize_v2(contents, seen)
    else:
        parts = {deserialize_v2(key, seen): deserialize_v2(part, seen) for key, part in contents}
        value = SEQUENCES[kind](parts.values()) if kind in SEQUENCES else MAPPINGS.get(kind, dict)(parts)
    seen[identity] = value
    return value
