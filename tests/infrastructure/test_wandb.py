"""Weights & Biases, through its real client: offline, and with its error reporting off."""

import html
import json
import re
import struct
import sys

import pytest
from processes import SUBPROCESS_ENV, run_command
from project import parametrize_scripts, ppo, rud_td3
from run_files import are_weights_equal, read_eval_rows, read_tensorboard_scalars
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from training import build_command, run_training, train_until_interrupt
from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7


def read_wandb_records(path):
    """A .wandb file is a LevelDB log: blocks of chunks, each with a checksum, a length and a type."""
    data, at, pending = path.read_bytes(), HEADER, b""
    while at + HEADER <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pending, at = pending + data[at + HEADER :][:length], at + HEADER + length
        if kind in (1, 4):  # whole, or the last part
            yield Record.FromString(pending)
            pending = b""
        at += -at % BLOCK if -at % BLOCK < HEADER else 0


def parse_wandb_items(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def test_tracked_run_sends_its_scalars_and_settings_and_stays_one_run(tmp_path):
    offline = SUBPROCESS_ENV | {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "HOME": str(tmp_path),
    }
    run_dir = tmp_path / "run"
    train_until_interrupt(rud_td3, run_dir, 3)  # Tracking may begin in a run that had none.
    for total in (60, 100):
        argv = build_command(rud_td3, run_dir, track=True, wandb_project_name="mine", total_timesteps=total)
        result = run_command(argv, env=offline)
        assert result.returncode == 0, result.stderr
    assert are_weights_equal(run_dir, run_training(rud_td3, tmp_path / "plain", total_timesteps=100))

    sent = [
        record
        for path in sorted(run_dir.glob("wandb/offline-*/*.wandb"))
        for record in read_wandb_records(path)
    ]
    starts = [(record.run.run_id, record.run.project) for record in sent if record.HasField("run")]
    assert len(starts) >= 2
    assert set(starts) == {((run_dir / "wandb-id.txt").read_text(), "mine")}
    overrides = parse_wandb_items(item for record in sent for item in record.config.update)
    assert (overrides["fixed_frames"], overrides["total_timesteps"]) == (4, 100)
    history = [parse_wandb_items(record.history.item) for record in sent if record.HasField("history")]
    returns = [(row["global_step"], row["eval/return_mean"]) for row in history if "eval/return_mean" in row]
    assert returns == [(int(row["step"]), float(row["return_mean"])) for row in read_eval_rows(run_dir)[1:]]
    tags = EventAccumulator(str(run_dir)).Reload().Tags()["scalars"]
    assert {key for row in history for key in row if "/" in key} == set(tags)
    assert sum("charts/episodic_return" in row for row in history) == len(
        read_tensorboard_scalars(run_dir, "charts/episodic_return")
    )


def test_without_client_error_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(rud_td3.RunError, match="pip install wandb"):
        run_training(rud_td3, tmp_path, track=True)


@parametrize_scripts(rud_td3, ppo)
def test_settings_are_in_tensorboard(script, tmp_path):
    (event,) = (
        EventAccumulator(str(run_training(script, tmp_path))).Reload().Tensors("hyperparameters/text_summary")
    )
    assert b" gamma=0.99," in event.tensor_proto.string_val[0]


def test_name_stays_text_in_tensorboard(tmp_path):
    name = "a|b\n![i](u.png) <b>*c*</b>"
    events = EventAccumulator(str(run_training(rud_td3, tmp_path, exp_name=name))).Reload()
    page = markdown_to_safe_html(events.Tensors("hyperparameters/text_summary")[0].tensor_proto.string_val[0])
    assert f"exp_name={name!r}" in html.unescape(re.search(r"(?s)<code>(.*?)</code>", page)[1])
    assert not re.search("<img|<b>|<em>", page)
