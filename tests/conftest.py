import gc
import multiprocessing
import os

import hypothesis
import mujoco
import pytest
import torch

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before any test imports onnxruntime
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
hypothesis.settings.load_profile("seeded")
mujoco.set_mju_user_warning(lambda _: None)
# Creating an optimizer imports torch._dynamo, which takes as long as importing torch.
multiprocessing.set_forkserver_preload(["torch._dynamo", "gymnasium", "mujoco"])


@pytest.fixture(autouse=True)
def isolated_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def preloaded_workers(monkeypatch):
    """Start the parallel script's workers from a server that has imported PyTorch, which saves seconds.

    A test that runs the script as a command still spawns them.
    """
    get_context = multiprocessing.get_context
    monkeypatch.setattr(
        multiprocessing,
        "get_context",
        lambda method=None: get_context(method and method.replace("spawn", "forkserver")),
    )


@pytest.fixture
def restore_process_state(monkeypatch):
    """For a test that calls a command which configures its process for training."""
    monkeypatch.setattr(os, "environ", os.environ.copy())
    yield
    torch.set_flush_denormal(False)


def pytest_collection_finish():
    gc.freeze()  # Garbage collection then skips the objects of the imported libraries.
