"""Reading the files of a run directory."""

import csv
import json
from pathlib import Path

import torch
from project import rud_td3
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def load_checkpoint(run_dir):
    return torch.load(run_dir / "checkpoint.pt", weights_only=True)


def read_eval_rows(run_dir):
    """The rows of eval.csv as text, without the one column that differs between equal runs."""
    with (run_dir / "eval.csv").open() as file:
        return [{name: row[name] for name in row if name != "seconds"} for row in csv.DictReader(file)]


def read_tensorboard_scalars(run_dir, tag):
    events = EventAccumulator(str(run_dir), size_guidance={"scalars": 0}).Reload()
    return [(event.step, event.value) for event in events.Scalars(tag)]


def snapshot_directory(run_dir):
    return {path.name: path.read_bytes() for path in run_dir.iterdir() if path.name != ".lock"}


def flatten_tensors(value, name=""):
    if isinstance(value, dict):
        return {
            key: x for own, part in value.items() for key, x in flatten_tensors(part, f"{name}.{own}").items()
        }
    return {name: value} if isinstance(value, torch.Tensor) else {}


def load_weights(run_dir):
    """The networks and the optimizers' moments."""
    with torch.serialization.safe_globals(rud_td3.NUMPY_SAFE_GLOBALS):
        saved = load_checkpoint(run_dir)
    found = flatten_tensors({name: saved.get(name) for name in ("networks", "attributes", "tensors")})
    assert found
    return {name: tensor for name, tensor in found.items() if ".losses." not in name}


def are_weights_equal(one, other):
    first, second = load_weights(one), load_weights(other)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def read_config(run_dir):
    return json.loads((Path(run_dir) / "config.json").read_text())


def read_returns(run_dir):
    return [float(row["return_mean"]) for row in read_eval_rows(run_dir)]
