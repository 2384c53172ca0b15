"""Recording a video of an episode."""

import importlib
import itertools
import math
import numbers
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import imageio.v2 as imageio
import numpy as np
import torch
from PIL import Image

from rud_tools import ToolError
from rud_tools.policy import envs

MAX_FPS = 25
RENDERING_HINT = "Without a display, MuJoCo needs OSMesa (apt install libosmesa6), or EGL and MUJOCO_GL=egl."


def load_renderer() -> None:
    # Any optimizer imports this module, and it loads Triton, whose LLVM segfaults if OSMesa's was loaded first.
    importlib.import_module("torch._dynamo")
    if sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "osmesa")  # MuJoCo reads it on import, which follows
    try:
        import mujoco  # noqa: F401
    except (ImportError, AttributeError, RuntimeError) as error:
        raise ToolError(
            f"cannot load MuJoCo with MUJOCO_GL={os.getenv('MUJOCO_GL')}: {error}\n{RENDERING_HINT}"
        ) from error


def select_tracking_camera(env: Any) -> None:
    """Select the model's tracking camera, because a trained robot leaves the view of the default one."""
    if renderer := getattr(env.unwrapped, "mujoco_renderer", None):
        cameras = [renderer.model.camera(index).name for index in range(renderer.model.ncam)]
        if "track" in cameras:
            renderer.camera_id = cameras.index("track")


def get_steps_per_second(env: Any) -> float:
    """Prefer dt, the simulated time of a step, because render_fps is often only a display rate."""
    dt = getattr(env.unwrapped, "dt", None)
    if isinstance(dt, numbers.Real) and float(dt) > 0:
        return 1 / float(dt)
    return env.metadata.get("render_fps") or MAX_FPS


def render_frame(env: Any) -> Image.Image:
    try:
        frame = env.render()
        if frame is not None:
            return Image.fromarray(np.asarray(frame, np.uint8)).convert("RGB")
    except NotImplementedError:
        pass
    except Exception as error:
        raise ToolError(f"cannot render {env.spec.id}: {error!r}\n{RENDERING_HINT}") from error
    raise ToolError(f"{env.spec.id} does not render: with render_mode='rgb_array', render() gives no image.")


def record_video(actor: torch.nn.Module, env: Any, seed: int, path: Path, seconds: float, width: int) -> None:
    steps_per_second = get_steps_per_second(env)
    stride = math.ceil(steps_per_second / MAX_FPS)  # Skipping steps keeps the video in real time.
    fps = steps_per_second / stride
    frames = render_episode(actor, env, seed, math.ceil(seconds * steps_per_second), stride, width)
    first = next(frames)  # before the file is opened, so that a failure to render costs nothing
    path.parent.mkdir(parents=True, exist_ok=True)
    gif = path.suffix.lower() == ".gif"
    options: dict[str, Any] = (
        {"duration": 1000 / fps, "loop": 0} if gif else {"fps": fps, "macro_block_size": 2}
    )
    with imageio.get_writer(path, **options) as writer:
        is_black = True
        for frame in itertools.chain([first], frames):
            writer.append_data(frame)
            is_black = is_black and not frame.any()
    if is_black:
        print(
            f"warning: every frame of {path.name} is black. With SDL_VIDEODRIVER=dummy, some environments draw "
            "nothing: try SDL_VIDEODRIVER=offscreen.",
            file=sys.stderr,
        )


def render_episode(
    actor: torch.nn.Module, env: Any, seed: int, steps: int, stride: int, width: int
) -> Iterator[np.ndarray]:
    envs.set_random_seed(seed)
    obs, _ = env.reset(seed=seed)
    for step in range(steps):
        if step % stride == 0:
            image = render_frame(env)
            yield np.asarray(image.resize((width, round(width * image.height / image.width))))
        obs, _, terminated, truncated, _ = env.step(envs.predict_action(actor, obs))
        if terminated or truncated:
            return
