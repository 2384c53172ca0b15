"""Modified copies of the scripts, and the lines at which tests edit them."""

import re
import shutil
from pathlib import Path

from processes import run_command
from project import ROOT, rud_td3

from rud_tools.runs import scripts

AGENT_INIT_LINE = "        self.update_count = 0\n"
UPDATE_COUNT_LINE = "        self.update_count += 1\n"
CUDA_FLAG_LINE = "    cuda: bool = True\n"
FIRST_IMPORT_LINE = "import copy\n"
TARGET_Q_LINE = "        target_q = self.compute_target_q(batch)\n"
CRITIC_STEP_LINE = "        self.critic_optimizer.step()\n"
CRITIC_ZERO_GRAD_LINE = "        self.critic_optimizer.zero_grad()\n"
UPDATE_ACTOR_LINE = "            self.update_actor(batch)\n"
LAST_WRAPPER_CALL = "    return gym.wrappers.TransformObservation("
BUFFER_INIT_LINE = "        self.num_added = 0\n"
HIDDEN_ACTIVATION = "out_features), nn.ReLU(inplace=True)]"
RELU_TO_ELU_EDIT = ("nn.ReLU(inplace=True)", "nn.ELU()")


def create_modified_script(path, *edits, of=rud_td3):
    """Import a copy of a script. `edits` alternates between old and new text of its algorithm section."""
    algorithm_section, marker, infrastructure_section = (
        Path(getattr(of, "__file__", of)).read_text().partition("\n# The algorithm ends here")
    )
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in algorithm_section, old
        algorithm_section = algorithm_section.replace(old, new, 1)
    Path(path).write_text(algorithm_section + marker + infrastructure_section)
    shutil.rmtree(Path(path).parent / "__pycache__", ignore_errors=True)
    return scripts.load_module(Path(path).resolve())


def apply_recipe(name, run_dir="."):
    """The fork that a recipe makes, by the command that its patch opens with."""
    text = (ROOT / "recipes" / f"{name}.patch").read_text()
    _, _, made, parent, patch = re.search(r"(?m)^    (patch .*)", text)[1].split()
    path = Path(run_dir, made).resolve()
    result = run_command(["patch", "--fuzz=0", "-o", path, ROOT / parent, ROOT / patch])
    assert result.returncode == 0, result.stdout + result.stderr
    return scripts.load_module(path)
