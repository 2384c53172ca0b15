"""With graphs, a run gets the weights that it gets without, or an error. Each test runs with a fake for
CUDA's graphs, and again on a GPU if there is one."""

import math
import re
import weakref

import fake_cuda_graph
import pytest
import torch
from processes import run_command
from project import (
    ROOT,
    baselines,
    parallel,
    parametrize_scripts,
    rud_ddpg,
    rud_sac,
    rud_td3,
    td3,
)
from run_files import are_weights_equal, flatten_tensors, load_checkpoint, read_eval_rows
from script_edits import (
    AGENT_INIT_LINE,
    CRITIC_STEP_LINE,
    CRITIC_ZERO_GRAD_LINE,
    HIDDEN_ACTIVATION,
    TARGET_Q_LINE,
    UPDATE_ACTOR_LINE,
    UPDATE_COUNT_LINE,
    apply_recipe,
    create_modified_script,
)
from spies import spy_on_method
from training import build_command, run_training, train_until_interrupt

REQUIRES_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["fake", pytest.param("GPU", marks=REQUIRES_GPU)])
def enable_graphs(request, monkeypatch):
    """Return a function that installs any fake in a script, and returns the Args overrides for graphs."""

    def get_overrides(script):
        if request.param == "fake":
            fake_cuda_graph.install_fake_graphs(monkeypatch, script)
        return {"cuda": request.param == "GPU"}

    return get_overrides


def build_edits(init="", inside="", outside=""):
    """A line each for Agent.__init__, for the graphed update_critics, and for update."""
    lines_by_anchor = {AGENT_INIT_LINE: init, TARGET_Q_LINE: inside, UPDATE_COUNT_LINE: outside}
    return tuple(x for old, line in lines_by_anchor.items() if line for x in (old, f"{old}        {line}\n"))


def build_layer_edit(name):
    return HIDDEN_ACTIVATION, f"out_features), nn.{name}, nn.ReLU()]"


def assert_matches_eager(script, root, **overrides):
    with pytest.MonkeyPatch.context() as patch:
        captures = spy_on_method(patch, script.CudaGraphRunner, "capture_graphs", lambda _: None)
        graphed, plain = (
            run_training(script, root / str(x), cuda_graphs=x, **overrides) for x in (True, False)
        )
    assert len(captures) == 1
    assert are_weights_equal(graphed, plain)
    assert read_eval_rows(graphed) == read_eval_rows(plain)
    losses = [load_checkpoint(run_dir)["attributes"]["losses"] for run_dir in (graphed, plain)]
    torch.testing.assert_close(*losses, atol=0, rtol=0)


@parametrize_scripts(rud_td3, td3, rud_ddpg, rud_sac, parallel, baselines)
def test_graphs_give_released_script_same_run(script, enable_graphs, tmp_path):
    assert_matches_eager(script, tmp_path, **enable_graphs(script))


@pytest.mark.parametrize(
    "overrides",
    [
        {"bf16": True},
        {"policy_frequency": 7},
        {"env_id": "Humanoid-v4", "env_kwargs": {"max_episode_steps": 5}},
    ],
    ids=["TF32", "a delay of 7", "Humanoid's width"],
)
def test_graphs_give_same_run_with_other_settings(overrides, enable_graphs, tmp_path):
    assert_matches_eager(rud_td3, tmp_path, **enable_graphs(rud_td3), **overrides)


SUPPORTED_EDITS = {
    "clipping": (
        CRITIC_STEP_LINE,
        "        nn.utils.clip_grad_norm_(self.critic.parameters(), 1e-3)\n" + CRITIC_STEP_LINE,
    ),
    "dropout": build_layer_edit("Dropout(0.3)"),
    "layer normalization": build_layer_edit("LayerNorm(out_features)"),
    "batch normalization": build_layer_edit("BatchNorm1d(out_features)"),
    "a reset in place": build_edits(outside="self.update_count % 20 or self.critic.qf1[0].reset_parameters()"),
    "exploration's state in a CPU tensor": (
        *build_edits("self.sigma = torch.ones(1).double()", outside="self.sigma = self.sigma * 0.99"),
        "self.args.exploration_noise *",
        "self.sigma.item() *",
    ),
    "an optimizer outside the graphs": build_edits(
        "self.temperature = nn.Parameter(torch.ones(1, device=device)); "
        "self.extra = torch.optim.Adam([self.temperature], fused=True)",
        "target_q = target_q * self.temperature.detach()",
        "self.extra.zero_grad(); self.temperature.sum().backward(); self.extra.step()",
    ),
}


@pytest.mark.parametrize("changes", SUPPORTED_EDITS.values(), ids=SUPPORTED_EDITS)
def test_fork_that_graph_can_follow_gets_same_run(changes, enable_graphs, tmp_path):
    script = create_modified_script("mine.py", *changes)
    assert_matches_eager(script, tmp_path, **enable_graphs(script))


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("recipes/*.patch")))
def test_recipe_documents_its_graph_support(name, enable_graphs, tmp_path):
    script = apply_recipe(name)
    assert ("CUDA graphs: yes" in (ROOT / "recipes" / f"{name}.patch").read_text()) == script.Args.cuda_graphs
    assert_matches_eager(script, tmp_path, **enable_graphs(script))


SCALED = "target_q = target_q * self.scale"
REJECTED_EDITS = {
    "a scheduler": (
        build_edits(
            "self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.critic_optimizer, 0.9)",
            "",
            "self.scheduler.step()",
        ),
        "changed to .* after the capture",
    ),
    "a new network": (
        build_edits(outside="self.target_actor = copy.deepcopy(self.actor)"),
        "target_actor changed",
    ),
    "new weights": (
        build_edits(outside="self.actor.net[0].bias.data = self.actor.net[0].bias.data * 0.9"),
        "actor_optimizer.*params.1 changed",
    ),
    "cleared moments": (
        build_edits(outside="self.update_count % 9 or self.critic_optimizer.state.clear()"),
        "critic_optimizer.state changed",
    ),
    "item": (build_edits(inside="target_q = target_q - target_q.mean().item()"), "update_critics reads"),
    "NumPy's generator": (build_edits(inside="target_q = target_q + np.random.rand()"), "draws from a CPU RNG"),
    "Python's generator": (build_edits(inside="target_q = target_q + random.random()"), "draws from a CPU RNG"),
    "the count": (
        build_edits(inside="target_q = target_q / (1 + self.update_count)"),
        "reads self.update_count",
    ),
    "a test of the count": (
        build_edits(inside="target_q = target_q * (self.update_count != 15)"),
        "reads self.update_count",
    ),
    "an earlier loss": (
        build_edits(inside="target_q = target_q + self.losses.get('qf1_loss', target_q).detach().tanh()"),
        "reads",
    ),
    "an Adam that is not fused": (("fused=True", "fused=False"), "not fused"),
    "a field of args": (build_edits(outside="self.args.gamma *= 0.99"), "args.gamma changed"),
    "a submodule's attribute": (
        (*build_layer_edit("Dropout(0.3)"), *build_edits(outside="self.critic.qf1[3].p *= 0.9")),
        r"3\.p changed",
    ),
    "a training mode": (build_edits(outside="self.critic.train(self.update_count < 9)"), "training changed"),
    "a mode that comes back": (
        (
            UPDATE_ACTOR_LINE,
            f"            self.critic.train(self.update_count != 12)\n"
            f"{UPDATE_ACTOR_LINE}            self.critic.train()\n",
        ),
        "training changed",
    ),
    "frozen weights": (
        build_edits(outside="self.critic.qf2.requires_grad_(self.update_count < 9)"),
        "critic_optimizer.*params.* changed",
    ),
    "a NumPy scalar": (
        build_edits("self.scale = np.float32(1)", SCALED, "self.scale *= np.float32(0.9)"),
        "scale changed",
    ),
    "an array": (build_edits("self.scale = np.ones(1)", SCALED + "[0]", "self.scale *= 0.9"), "scale changed"),
    "a CPU tensor of no dimensions": (
        build_edits("self.scale = torch.ones(()).double()", SCALED, "self.scale.mul_(0.9)"),
        "scale changed",
    ),
    "a CPU tensor that the graph changes": (
        build_edits("self.sigma = torch.ones(1).double()", "self.sigma.mul_(0.9)"),
        "modifies a CPU tensor",
    ),
    "a counter in the graph": (build_edits("self.calls = 0", "self.calls += 1"), "calls changed"),
    "gradients that are dropped outside": (
        (CRITIC_ZERO_GRAD_LINE, "", *build_edits(outside=CRITIC_ZERO_GRAD_LINE.strip())),
        "critic_optimizer.*params.* changed",
    ),
    "a returned value": (("qf2_loss=q2_loss)\n", "qf2_loss=q2_loss)\n        return q1\n"), "returns a value"),
    "an edited batch": (build_edits(inside="batch.obs.add_(0.1)"), "modifies its batch"),
    "a smaller batch": (
        ("self.update_actor(batch)", "self.update_actor(Batch(*(x[:1] for x in batch)))"),
        "shape",
    ),
    "a second argument": (
        (
            "self.update_actor(batch)",
            "self.update_actor(batch, 1)",
            "update_actor(self, batch: Batch",
            "update_actor(self, batch, _",
        ),
        "takes more than a batch",
    ),
}


@pytest.mark.parametrize(("changes", "cause"), REJECTED_EDITS.values(), ids=REJECTED_EDITS)
def test_any_other_fork_is_rejected_before_result_and_hint_works(changes, cause, enable_graphs, tmp_path):
    script = create_modified_script("mine.py", *changes)
    overrides = enable_graphs(script) | {"checkpoint_seconds": 0}
    if overrides["cuda"] and cause == "update_critics reads":  # CUDA's own refusal can spoil its process.
        message = run_command(build_command(script, tmp_path / "rejected", **overrides)).stderr
    else:
        with pytest.raises(script.RunError) as rejection:
            run_training(script, tmp_path / "rejected", **overrides)
        message = str(rejection.value)
    assert re.search(f"(?s){cause}.*--no-cuda-graphs", message)
    assert [row["step"] for row in read_eval_rows(tmp_path / "rejected")] == ["0"]
    assert (
        read_eval_rows(run_training(script, tmp_path / "cured", cuda_graphs=False, **overrides))[-1]["step"]
        == "60"
    )


@parametrize_scripts(rud_td3, rud_ddpg, rud_sac, baselines)
def test_run_resumes_bit_exact_with_graphs_or_without(script, enable_graphs, tmp_path, capsys):
    overrides = enable_graphs(script) | {"checkpoint_seconds": 0}
    for step, has_graphs in [(14, True), (23, True), (38, False), (49, True)]:
        train_until_interrupt(script, tmp_path / "resumed", step, cuda_graphs=has_graphs, **overrides)
    assert are_weights_equal(
        *(run_training(script, tmp_path / name, **overrides) for name in ("resumed", "uninterrupted"))
    )
    assert not capsys.readouterr().err
    for name in ("checkpoint.pt", "policy.pt", "best.pt"):
        assert all(
            tensor.is_cpu for tensor in flatten_tensors(torch.load(tmp_path / "resumed" / name)).values()
        )


def test_loss_is_never_seen_between_its_capture_and_its_first_replay(enable_graphs, tmp_path, monkeypatch):
    def total(run, _step):
        return sum(loss.sum().item() for loss in run.agent.losses.values())

    overrides = enable_graphs(rud_td3) | {"fixed_frames": 1, "policy_frequency": 5, "checkpoint_seconds": 0}
    totals = spy_on_method(monkeypatch, rud_td3.Run, "end_iteration", total)
    for has_graphs in (True, False):
        run_training(rud_td3, tmp_path / str(has_graphs), cuda_graphs=has_graphs, **overrides)
    assert totals[:60] == totals[60:]
    assert all(map(math.isfinite, totals))


def test_fake_freezes_python_as_graph_does(tmp_path, monkeypatch):
    """A global variable is the one thing that the scripts cannot see."""
    changes = build_edits(inside="target_q = target_q * SCALE[0]", outside="SCALE[0] = 0.9**self.update_count")
    for has_graphs in (True, False):
        script = create_modified_script("mine.py", *changes, "class Batch", "SCALE = [1.0]\nclass Batch")
        fake_cuda_graph.install_fake_graphs(monkeypatch, script)
        run_training(script, tmp_path / str(has_graphs), cuda_graphs=has_graphs)
    assert not are_weights_equal(tmp_path / "True", tmp_path / "False")


def test_no_graph_outlives_its_run(enable_graphs, tmp_path, monkeypatch):
    graphs = []
    capture_graph = rud_td3.CudaGraphRunner.capture_graph

    def record_graph(*args):
        graph = capture_graph(*args)
        graphs.append(weakref.ref(graph))
        return graph

    overrides = enable_graphs(rud_td3)
    monkeypatch.setattr(rud_td3.CudaGraphRunner, "capture_graph", record_graph)
    monkeypatch.setattr(rud_td3.gc, "collect", lambda: graphs.append(lambda: None))
    for name in ("first", "second"):
        run_training(rud_td3, tmp_path / name, **overrides)
        assert [graph() for graph in graphs] == [None] * len(graphs)
    assert [type(graph) is weakref.ref for graph in graphs] == [False, True, True] * 2  # gc.collect() is first.
    assert are_weights_equal(tmp_path / "first", tmp_path / "second")
