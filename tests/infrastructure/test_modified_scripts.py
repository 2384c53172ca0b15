"""Changes that a researcher makes to a fork's algorithm section. None needs an edit elsewhere."""

from pathlib import Path

import conformance
import pytest
import torch
from project import rud_td3
from run_files import are_weights_equal, load_checkpoint, read_eval_rows, read_tensorboard_scalars
from script_edits import (
    AGENT_INIT_LINE,
    BUFFER_INIT_LINE,
    CRITIC_STEP_LINE,
    CUDA_FLAG_LINE,
    FIRST_IMPORT_LINE,
    HIDDEN_ACTIVATION,
    UPDATE_COUNT_LINE,
    create_modified_script,
)
from training import run_training, train_until_interrupt

from rud_tools import policy
from rud_tools.policy.export import export_policy


def build_state_edits(init, update):
    """An agent that keeps something more, from which each update computes `bonus`, a shift of its rewards."""
    lines = "".join(f"        {line}\n" for line in [*update, "batch.reward.add_(float(bonus))"])
    first = "        self.update_critics(batch)"
    return (
        AGENT_INIT_LINE,
        AGENT_INIT_LINE + "".join(f"        {line}\n" for line in init),
        first,
        lines + first,
        FIRST_IMPORT_LINE,
        FIRST_IMPORT_LINE + "import collections\n",
    )


HELPER = """class Total:
    def __init__(self):
        self.sums = torch.zeros(2)
    def grow(self):
        return self.sums.add_(0.1)[0].item()
    def state_dict(self):
        return {"sums": self.sums}
    def load_state_dict(self, state):
        self.sums = state["sums"]
"""
ACTOR_NORM = (
    "self.net = create_mlp(obs_dim, action_dim, args)",
    "self.net, self.norm = create_mlp(obs_dim, action_dim, args), nn.BatchNorm1d(obs_dim)",
    "self.net(obs).tanh()",
    "self.net(self.norm(obs)).tanh()",
)
FORKS = {
    "a learned temperature": build_state_edits(
        [
            "self.temperature = torch.ones(1, requires_grad=True)",
            "self.extra = torch.optim.RMSprop([self.temperature], momentum=0.5)",
        ],
        [
            "self.extra.zero_grad()",
            "(self.temperature * batch.reward).square().mean().backward()",
            "self.extra.step()",
            "bonus = self.temperature.item()",
        ],
    ),
    "a scheduler": (
        AGENT_INIT_LINE,
        AGENT_INIT_LINE
        + "        self.schedule = torch.optim.lr_scheduler.MultiStepLR(self.critic_optimizer, [9, 40])\n",
        UPDATE_COUNT_LINE,
        UPDATE_COUNT_LINE + "        self.schedule.step()\n",
    ),
    "a learning rate set directly": (
        UPDATE_COUNT_LINE,
        UPDATE_COUNT_LINE + "        self.actor_optimizer.param_groups[0]['lr'] *= 0.9\n",
    ),
    "numbers and arrays": build_state_edits(
        ["self.mean, self.total, self.last = np.zeros(2), np.float32(0), None"],
        [
            "bonus = self.mean[0] + self.total + (0 if self.last is None else self.last.sum())",
            "self.mean += 0.1",
            "self.total, self.last = self.total + np.float32(0.01), batch.obs.clone()",
        ],
    ),
    "containers": build_state_edits(
        ["self.recent, self.counts = [], collections.Counter()", "self.past = [np.zeros(1)] * 2"],
        [
            "self.recent = [*self.recent[-2:], batch.obs.numpy().copy()]",
            "self.counts[self.update_count % 3, 'key'] += 1",
            "self.past = [self.past[1], self.past[0] + batch.obs[0].numpy()]",
            "bonus = self.recent[0].sum().item() + self.counts[0, 'key'] + self.past[0][0]",
        ],
    ),
    "a list of live weights": build_state_edits(
        ["self.watched, self.squash = nn.ParameterList(self.actor.parameters()), torch.tanh"],
        ["bonus = self.squash(self.watched[0].sum()).item()"],
    ),
    "an array in the buffer": (
        BUFFER_INIT_LINE,
        "        self.num_added, self.drift = 0, np.zeros(1)\n",
        "        row = np.concatenate",
        "        self.drift += 0.1\n        reward += self.drift[0]\n        row = np.concatenate",
    ),
    "a helper with state_dict in the buffer": (
        "class ReplayBuffer:",
        HELPER + "class ReplayBuffer:",
        BUFFER_INIT_LINE,
        "        self.num_added, self.tree = 0, Total()\n",
        "        row = np.concatenate",
        "        reward += self.tree.grow()\n        row = np.concatenate",
    ),
    "batch normalization in the actor": ACTOR_NORM,
    "global RNGs": build_state_edits([], ["bonus = np.random.rand() + random.random()"]),
    "dropout": (HIDDEN_ACTIVATION, "out_features), nn.ReLU(), nn.Dropout(0.3)]"),
    "batch normalization": (
        "self.qf1 = create_mlp(obs_dim + action_dim, 1, args)",
        "self.qf1 = nn.Sequential(nn.BatchNorm1d(2), create_mlp(obs_dim + action_dim, 1, args))",
    ),
    "clipped gradients": (
        CRITIC_STEP_LINE,
        "        nn.utils.clip_grad_norm_(self.critic.parameters(), 1e-3)\n" + CRITIC_STEP_LINE,
    ),
    "AdamW": ("torch.optim.Adam(", "torch.optim.AdamW("),
    "SGD": ("torch.optim.Adam(", "torch.optim.SGD(", "fused=True", "momentum=0.9"),
    "two transitions a step": (
        "                obs = next_obs\n",
        "                buffer.add(-obs, -action, reward, -next_obs, terminated)\n"
        "                obs = next_obs\n",
    ),
}


@pytest.fixture(scope="module")
def original_policy(tmp_path_factory):
    return torch.load(run_training(rud_td3, tmp_path_factory.mktemp("original")) / "policy.pt")


@pytest.mark.parametrize("edits", FORKS.values(), ids=FORKS)
def test_change_takes_effect_and_conforms(edits, original_policy, tmp_path, capsys):
    script = create_modified_script("mine.py", *edits)
    conformance.check_resume_is_bit_exact(script.__file__, tmp_path)
    # Frequent evaluations must give the same weights, which also shows that the seed determines the run.
    run_dir = run_training(create_modified_script("again.py", *edits), "frequent_eval", eval_frequency=8)
    assert are_weights_equal(run_dir, tmp_path / "uninterrupted")
    assert not capsys.readouterr().err
    assert not torch.equal(torch.load(run_dir / "policy.pt")["net.0.weight"], original_policy["net.0.weight"])


def test_dropout_is_off_in_evaluation_and_in_use(tmp_path):
    script = create_modified_script("mine.py", *FORKS["dropout"])
    row = read_eval_rows(run_training(script, tmp_path / "run", eval_episodes=1))[-1]
    act, env, total = policy.load("run", script="mine.py"), script.gym.make("toy_envs:Reach-v0"), 0
    obs, _ = env.reset(seed=script.derive_seed(1, "evaluation", 60, 0))
    for _ in range(10):
        obs, reward, *_ = env.step(act(obs))
        total += reward
    assert total == pytest.approx(float(row["return_mean"]))


@pytest.mark.parametrize(
    ("edits", "name"),
    [
        (
            (
                *build_state_edits([], ["SEEN[0] += 1", "bonus = SEEN[0]"]),
                FIRST_IMPORT_LINE,
                FIRST_IMPORT_LINE + "SEEN = [0]\n",
            ),
            "SEEN.0",
        ),
        (
            build_state_edits(["self.actor.clock = 0"], ["self.actor.clock += 1", "bonus = self.actor.clock"]),
            "actor.clock",
        ),
        (
            (
                "        while global_step <",
                "        gain = 1.0\n        while global_step <",
                "obs = next_obs\n",
                "obs, gain = next_obs * np.float32(gain), gain * 0.9\n",
            ),
            "gain",
        ),
    ],
)
def test_check_of_resuming_names_state_that_was_not_saved(edits, name, tmp_path):
    with pytest.raises(AssertionError, match=f"not saved: .*{name}"):
        conformance.check_resume_is_bit_exact(create_modified_script("mine.py", *edits).__file__, tmp_path)


@pytest.mark.parametrize(
    ("edits", "name"),
    [
        (build_state_edits(["self.clock = itertools.count()"], ["bonus = 0"]), "hold .*itertools.count"),
        (build_state_edits(["self.rng = np.random.default_rng(1)"], ["bonus = 0"]), "hold .*numpy.random"),
        (
            ("self.num_added = 0", "self.num_added, self.recent = 0, __import__('collections').deque()"),
            "hold .*deque",
        ),
        (
            build_state_edits(["self.extra = {'a': list(self.parameters())}"], ["bonus = 0"]),
            "in extra.*nn.ParameterList",
        ),
        (build_state_edits(["self.extra = [nn.Linear(1, 1)]"], ["bonus = 0"]), "in extra.*nn.ParameterList"),
    ],
)
def test_state_that_checkpoint_cannot_hold_is_rejected_by_name_at_step_0(edits, name, tmp_path):
    script = create_modified_script("mine.py", *edits)
    with pytest.raises(script.RunError, match=name):
        run_training(script, tmp_path / "run")
    assert not (tmp_path / "run" / "eval.csv").exists()


@pytest.mark.parametrize("part", ["nn.Linear(1, 1)", "torch.optim.SGD(self.actor.parameters())"])
def test_part_that_is_made_late_is_rejected_when_it_is_first_saved(part, tmp_path):
    script = create_modified_script(
        "mine.py", *build_state_edits(["self.late = None"], [f"self.late, bonus = {part}, 0"])
    )
    with pytest.raises(script.RunError, match=r"cannot restore agent\.(_modules\.)?late"):
        run_training(script, tmp_path / "run", checkpoint_seconds=0)
    assert load_checkpoint(tmp_path / "run")["step"] == 4


def test_new_flags_take_any_type_and_value(tmp_path):
    fields = "    shift: float = -1.0\n    layers: int = 0\n    cap: float = float('inf')\n"
    fields += "    data: Path = Path('a')\n    share: Annotated[float, 0, 1] = 0.5\n"
    script = create_modified_script("mine.py", CUDA_FLAG_LINE, CUDA_FLAG_LINE + fields)
    train_until_interrupt(script, tmp_path / "run", 37, checkpoint_seconds=0)
    with pytest.raises(script.RunError, match=r"--shift -1.0 \(now -2.0\)"):
        run_training(script, tmp_path / "run", shift=-2.0)
    with pytest.raises(script.RunError, match=r"--share must be finite and in .0, 1."):
        run_training(script, tmp_path / "run", share=2.0)
    assert are_weights_equal(
        run_training(script, tmp_path / "run"), run_training(rud_td3, tmp_path / "original")
    )
    run_training(script, tmp_path / "other", data=Path("b"), layers=-3)
    assert policy.load("other", script="mine.py").args.data == Path("b")


def test_new_diagnostics_and_losses_are_logged(tmp_path):
    script = create_modified_script(
        "mine.py",
        *('        "q_mean":', '        "q_max": q.max(),\n        "answer": 42,\n        "q_mean":'),
        *(
            UPDATE_COUNT_LINE,
            UPDATE_COUNT_LINE
            + "        self.losses.update(half=0.5, count=torch.tensor(3), spread=np.ones(2))\n",
        ),
    )
    *_, last = read_eval_rows(run_training(script, tmp_path / "run"))
    assert (last["answer"], float(last["q_max"]) > float(last["q_mean"])) == ("42.0", True)
    assert [
        read_tensorboard_scalars(tmp_path / "run", f"losses/{name}")[-1][1]
        for name in ("half", "count", "spread")
    ] == [
        0.5,
        3,
        1,
    ]


def test_actor_with_batch_normalization_exports_and_its_target_follows_its_statistics(tmp_path):
    frozen_target = ("copy.deepcopy(self.actor)", "copy.deepcopy(self.actor).eval()")
    networks = load_checkpoint(
        run_training(create_modified_script("mine.py", *ACTOR_NORM, *frozen_target), tmp_path / "run")
    )["networks"]
    assert networks["actor.norm.running_var"].item() < 0.5
    assert torch.equal(networks["target_actor.norm.running_var"], networks["actor.norm.running_var"])
    # The export compares the ONNX file's actions with the actor's.
    export_policy(tmp_path / "run", tmp_path / "a.onnx", script=Path("mine.py"))
    assert (tmp_path / "a.onnx").exists()


@pytest.mark.parametrize("name", ["keys", "values", "items"])
def test_child_network_with_dict_method_name_trains(name, tmp_path):
    script = create_modified_script(
        "mine.py", AGENT_INIT_LINE, f"{AGENT_INIT_LINE}        self.{name} = nn.Linear(1, 1)\n"
    )
    conformance.check_resume_is_bit_exact(script.__file__, tmp_path)
    assert f"{name}.weight" in load_checkpoint(tmp_path / "resumed")["evaluator"]["previous_networks"]


def test_helper_that_buffer_makes_late_is_rejected(tmp_path):
    late = ("        self.num_added += 1\n", "        self.num_added += 1\n        self.tree = Total()\n")
    script = create_modified_script("mine.py", "class ReplayBuffer:", HELPER + "class ReplayBuffer:", *late)
    with pytest.raises(script.RunError, match=r"cannot restore buffer\.tree"):
        run_training(script, tmp_path / "run", checkpoint_seconds=0)
