"""The spaces that a run recorded, and the parts of an observation in the order in which they are flattened."""

from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rud_tools import ToolError
from rud_tools.runs import scripts


def check_spaces_unchanged(config: dict[str, Any], base_env: gym.Env) -> None:
    for name, old in config.get("spaces", {}).items():
        if (new := scripts.import_main_script().serialize_space(getattr(base_env, f"{name}_space"))) != old:
            raise ToolError(
                f"the environment's {name} space has changed since the run began.\nWas: {old}\nNow: {new}"
            )


def format_shapes(observation_space: gym.Space, action_space: gym.Space) -> str:
    """Describe the shapes that two environments must share for one policy to run on both."""
    descriptions = []
    for path, space in iter_leaf_spaces(observation_space):
        shape = (
            space.shape
            if isinstance(space, spaces.Box)
            else f"{type(space).__name__} of {spaces.flatdim(space)}"
        )
        descriptions.append(f"{format_path(path)} {shape}")
    return f"{', '.join(descriptions)} and action {action_space.shape}"


def deserialize_space(metadata: dict[str, Any]) -> gym.Space:
    """The inverse of the scripts' serialize_space. A kind that the facts do not settle raises KeyError."""

    def array(name: str) -> Any:
        values = np.array(metadata[name].split())
        values = values == "True" if metadata["dtype"] == "bool" else values.astype(metadata["dtype"])
        return np.resize(values, metadata["shape"])

    code_keys = {
        "Dict": lambda: spaces.Dict([(key, deserialize_space(part)) for key, part in metadata["spaces"]]),
        "Tuple": lambda: spaces.Tuple(deserialize_space(part) for _, part in metadata["spaces"]),
        "Box": lambda: spaces.Box(array("low"), array("high"), dtype=metadata["dtype"]),
        "Discrete": lambda: spaces.Discrete(
            int(metadata["n"]), start=int(metadata["start"]), dtype=metadata["dtype"]
        ),
        "MultiDiscrete": lambda: spaces.MultiDiscrete(array("nvec"), metadata["dtype"], start=array("start")),
        "MultiBinary": lambda: spaces.MultiBinary(metadata["shape"]),
    }
    return code_keys[metadata["kind"]]()


def iter_leaf_spaces(
    space: gym.Space, path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], gym.Space]]:
    """Yield each subspace that is not a Dict, with the path of keys to it."""
    if isinstance(space, spaces.Dict):
        for key, part in space.spaces.items():
            yield from iter_leaf_spaces(part, (*path, key))
    else:
        yield path, space


def get_by_path(observation: Any, path: tuple[str, ...]) -> Any:
    for key in path:
        observation = observation[key]
    return observation


def format_path(path: tuple[str, ...]) -> str:
    return ".".join(map(str, path)) or "observation"


def match_observation_keys(space: gym.Space, observation: Any, path: tuple[str, ...] = ()) -> Any:
    """Match an observation's keys to those of `space` as strings, which is how a run records them."""
    if isinstance(space, spaces.Tuple):
        return tuple(
            match_observation_keys(part, value, path) for part, value in zip(space, observation, strict=False)
        )
    if not isinstance(space, spaces.Dict):
        return observation
    given = {str(key): value for key, value in observation.items()} if isinstance(observation, Mapping) else {}
    for key in space:
        if str(key) not in given:
            raise ToolError(f"the observation must be a dict that has {format_path((*path, key))}.")
    return {key: match_observation_keys(part, given[str(key)], (*path, key)) for key, part in space.items()}
