"""Planning and running jobs. A fake for a script records its calls, and takes no time to start."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from processes import SUBPROCESS_ENV, run_command
from project import rud_td3
from run_files import are_weights_equal, read_config, read_eval_rows, read_returns, snapshot_directory
from script_edits import CUDA_FLAG_LINE, create_modified_script
from spies import spy_on_method
from stored_runs import FORMAT_2_SCRIPT, copy_fixture_run
from training import build_script_argv, run_training

from rud_tools import ToolError
from rud_tools.report import figures
from rud_tools.report.report import generate_report
from rud_tools.runs import scripts
from rud_tools.runs.reader import UNTRAINED_WARNING
from rud_tools.sweep import __main__ as sweep
from rud_tools.sweep import grid, local, plan, slurm, stacks

FAKE_SCRIPT = """
import json, os, sys, time
def note(event):
    with open("calls", "a") as calls:
        print(json.dumps([event, sys.argv[1:], os.getenv("CUDA_VISIBLE_DEVICES")]), file=calls)
note("start")
time.sleep(0.3)
note("end")
if sys.argv[sys.argv.index("--seed") + 1] == os.getenv("FAILING_SEED"):
    sys.exit("it broke")
"""


def build_line(name="td3", seed=1, env_id="toy_envs:Reach-v0", steps=60):
    return f"{name} --env-id {env_id} --seed {seed} --total-timesteps {steps} --fixed-frames 4"


def build_test_jobs(*lines, grid="", argv=(), use_fake_script=False):
    jobs = plan.build_jobs(list(lines), grid, list(argv), Path("my runs").absolute())
    if use_fake_script:
        Path("fake script.py").write_text(FAKE_SCRIPT)
        for job in jobs:
            job.command[1] = "fake script.py"
    return jobs


def read_calls():
    return [json.loads(text) for text in Path("calls").read_text().splitlines()]


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A directory of scripts that a test may edit."""
    shutil.copy(rud_td3.__file__, tmp_path)
    monkeypatch.setattr(scripts, "SCRIPTS_DIR", tmp_path)
    monkeypatch.setenv("PYTHONPATH", SUBPROCESS_ENV["PYTHONPATH"])
    monkeypatch.setattr(sweep, "build_report", lambda _: True)


@pytest.fixture
def run_sweep(checkout, monkeypatch, capsys):
    def run(*lines, stack=1, **changes):
        """Return the exit status and the output."""
        argv = build_script_argv(rud_td3, **changes)
        for name in ("--env-id", "--total-timesteps", "--fixed-frames"):
            del argv[argv.index(name) : argv.index(name) + 2]
        monkeypatch.setattr(
            sys, "argv", ["sweep", "--suite=mine", "--runs-dir=runs", f"--stack={stack}", "--", *argv]
        )
        monkeypatch.setattr(sys, "stdin", lines)
        monkeypatch.setattr(sweep.signal, "signal", lambda *_: None)
        capsys.readouterr()
        return sweep.main(), "".join(capsys.readouterr())

    return run


def get_run_dir(name, seed=1, env_id="toy_envs-Reach-v0"):
    return Path(f"runs/{env_id}__{name}__F4__seed{seed}").absolute()


def test_grid_runs_every_combination_in_directory_of_its_own():
    jobs = build_test_jobs(
        build_line("rud_td3"),
        build_line("td3"),
        build_line("td3"),
        grid="learning-rate=1e-4,1e-3  tau=0.005,0.02",
    )
    assert [(job.args.learning_rate, job.args.tau) for job in jobs] == [
        (rate, tau) for rate in (1e-4, 1e-3) for tau in (0.005, 0.02)
    ] * 2
    assert jobs[-1].name == "toy_envs-Reach-v0__td3__F1__learning-rate=1e-3__tau=0.02__seed1"
    assert jobs[-1].command[-4:] == ["--learning-rate", "1e-3", "--tau", "0.02"]


def test_grids_values_reach_command_as_typed():
    kwargs = """{"a": [1, 2], "b": "x=1, $(touch ran) ' \\" y=2"}"""
    text = f"hidden_sizes=8 8,9 env-kwargs={kwargs},{{}} bf16=false exp-name=`touch ran`;*,../a,..-a"
    jobs = build_test_jobs(build_line(), grid=text, use_fake_script=True)
    assert len({job.run_dir for job in jobs}) == 12
    assert {job.run_dir.parent.name for job in jobs} == {"my runs"}
    local.LocalScheduler(jobs[:1], 1, {}, {}).run()
    typed = ["--hidden-sizes", "8", "8", "--env-kwargs", kwargs, "--no-bf16", "--exp-name", "`touch ran`;*"]
    assert read_calls()[0][1][-8:] == typed
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("name", "text", "argv", "message"),
    [
        ("ppo", "tau=0.1", [], "ppo_continuous.py cannot run: it has no flag --tau"),
        ("ppo", "", ["--tau", "0.1"], "ppo_continuous.py cannot run: .*--tau"),
        ("td3", "tau=0.1,7", [], "--tau must be finite and in"),
        ("td3", "learning-rate=nan", [], "--learning-rate must be"),
        ("td3", "batch-size=1.5", [], "--batch-size"),
        ("td3", "env-kwargs=[1]", [], "JSON object"),
        ("ddpg", "hidden-sizes=8", [], "two or more sizes"),
        ("rud_td3_parallel", "num-envs=2,5", [], "above F"),
        ("td3", "tau", [], "GRID needs"),
        ("td3", "tau=0.1,", [], "GRID needs"),
        ("td3", "tau=0.1 tau=0.2", [], "twice"),
        ("td3", "hidden-sizes=256,256", [], "repeats a value.*hidden-sizes=64 64,256 256"),
        ("td3", "tau=0.1,1e-1", [], "repeats a value"),
        ("td3", "seed=1,2", [], "use SEEDS"),
        ("td3", "tau=0.1", ["--tau=0.2"], "both in GRID and after"),
    ],
)
def test_bad_flag_or_value_is_rejected_before_anything_runs(name, text, argv, message):
    with pytest.raises(ToolError, match=message):
        build_test_jobs(build_line(name), grid=text, argv=argv)


def test_grid_over_forks_own_flag_runs_its_parent_once_and_compares_each_value_with_it(run_sweep):
    flag = CUDA_FLAG_LINE
    create_modified_script("mine_continuous.py", flag, flag + "    own_flag: int = 1\n")
    jobs = build_test_jobs(build_line("rud_td3"), build_line("mine"), grid="own-flag=1,2 tau=0.1,0.2")
    assert [(job.args.tau, vars(job.args).get("own_flag")) for job in jobs] == [
        *((tau, None) for tau in (0.1, 0.2)),
        *((tau, value) for value in (1, 2) for tau in (0.1, 0.2)),
    ]
    assert jobs[0].name == "toy_envs-Reach-v0__rud_td3__F4__tau=0.1__seed1"
    for job in jobs[::2]:
        run_training(
            job.script, job.run_dir, tau=0.1, **({"own_flag": job.args.own_flag} if job is not jobs[0] else {})
        )
    with pytest.MonkeyPatch.context() as patch:
        levels = spy_on_method(
            patch, figures, "plot_scores", lambda _axes, _setting, _score, _lines, levels: levels
        )
        generate_report([Path("my runs")], Path("out"))
    differences = pd.read_csv("out/differences.csv")
    assert differences.method.tolist() == [f"mine, F = 4, own_flag = {value}" for value in (1, 2)]
    assert set(differences.baseline) == {"RUD-TD3, F = 4"}
    assert levels[0]["RUD-TD3, F = 4, at 60 steps"].value == read_returns(jobs[0].run_dir)[-1]
    curve = pd.read_csv(jobs[0].run_dir / "eval.csv")
    area = np.trapezoid(curve.return_mean, curve.step)
    assert levels[1]["RUD-TD3, F = 4, at 60 steps"].value == pytest.approx(area / 60)
    assert Path("out/setting_own_flag.png").exists()


def test_no_grid_is_one_run_with_its_usual_name():
    assert [grid.format_name_suffix(cell) for cell in grid.expand_grid(" ")] == [""]


def test_two_environments_never_share_directory():
    with pytest.raises(ToolError, match="a:b-v0 and a/b-v0 would share"):
        build_test_jobs(build_line(env_id="a:b-v0"), build_line(env_id="a/b-v0"))


def test_run_counts_as_its_simulators_and_runs_alone_if_they_are_too_many():
    jobs = build_test_jobs(
        *(build_line("rud_td3_parallel", seed) for seed in (1, 2)), grid="num-envs=1,2,4", use_fake_script=True
    )
    queue, together = local.LocalScheduler(jobs, 3, {}, {}), []
    queue.print_progress = lambda _: together.append([job.cores for job in queue.running])
    queue.run()
    assert len(queue.done) == 6
    assert [1, 2] in together
    assert all(sum(cores) <= 3 or cores == [4] for cores in together)


@pytest.mark.parametrize(("limit", "started"), [(4, 8), (16, 10)])
def test_each_gpu_gets_few_runs_and_cpus_runs_do_not_wait(limit, started):
    jobs = build_test_jobs(*(build_line(seed=seed) for seed in range(10)), use_fake_script=True)
    jobs += build_test_jobs(build_line("ppo"), argv=["--no-cuda"], use_fake_script=True)
    queue = local.LocalScheduler(jobs, 64, {"4": limit, "6": limit}, {})
    queue.launch_ready_jobs()
    assert (list(queue.gpu_by_job.values()), list(queue.running)[-1]) == (["4", "6"] * (started // 2), jobs[-1])
    queue.run()
    assert {gpu for event, argv, gpu in read_calls() if "--no-cuda" not in argv} == {"4", "6"}


def test_progress_shows_counts_and_time_left(monkeypatch, capsys):
    monkeypatch.setenv("FAILING_SEED", "1")
    queue = local.LocalScheduler(
        build_test_jobs(*(build_line(seed=seed) for seed in (1, 2, 3, 4)), use_fake_script=True), 1, {}, {}
    )
    queue.start_time -= 3600
    queue.run()
    shown = capsys.readouterr().out.splitlines()
    assert shown[0].startswith("[0 done, 1 running, 0 failed, 3 waiting; time left unknown] start")
    assert shown[3].startswith("[1 done, 0 running, 1 failed, 2 waiting; 2h 01m left] done")
    assert queue.failed[0].log.read_text() == "it broke\n"


def test_slurm_gets_arrays_of_thousand_and_cpu_for_each_simulator(tmp_path, monkeypatch):
    """This sbatch runs only the last environment of each array."""
    sbatch = tmp_path / "sbatch"
    sbatch.write_text(
        '#!/bin/sh\necho "$1" $(grep -o "cpus.*=[0-9]" "$3") >>arrays\nSLURM_ARRAY_TASK_ID=${1##*-} bash "$3"'
    )
    sbatch.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
    argv = ["--exp-name", "$(touch ran) ' \" two\nlines"]
    jobs = build_test_jobs(
        *(build_line(seed=seed) for seed in range(1003)),
        build_line("rud_td3_parallel"),
        argv=argv,
        use_fake_script=True,
    )
    slurm.submit_jobs(jobs, tmp_path, 0)
    assert Path("arrays").read_text().splitlines() == [
        "--array=0-999 cpus-per-task=1",
        "--array=0-2 cpus-per-task=1",
        "--array=0-0 cpus-per-task=4",
    ]
    assert [arguments for _, arguments, _ in read_calls()[::2]] == [
        jobs[index].command[2:] for index in (999, 1002, 1003)
    ]
    assert not Path("ran").exists()
    assert run_command(["bash", "-n"], input=slurm.build_sbatch_script(jobs[:1], 1)).returncode == 0


def test_run_is_done_only_with_commands_code_and_settings(run_sweep):
    run_training(create_modified_script("mine_continuous.py", "= 0.99", "= 0.95"), get_run_dir("mine"))
    before = snapshot_directory(get_run_dir("mine"))
    for status, output in [
        run_sweep(build_line("mine")),
        run_sweep(build_line("mine", steps=30), exp_name="other"),
    ]:
        assert (status, "1 runs, 1 done" in output) == (0, True)

    status, output = run_sweep(build_line("mine"), build_line("mine", 2), tau=0.5)
    assert (status, "2 runs, 0 done" in output) == (1, True)
    assert f"{get_run_dir('mine')} was made with --tau 0.005 (now 0.5)" in output
    create_modified_script("mine_continuous.py", "= 0.99", "= 0.9")
    status, output = run_sweep(build_line("mine"), build_line("mine", 2), gamma=0.95)
    assert (status, f"{get_run_dir('mine')} was made by other code" in output) == (1, True)
    assert snapshot_directory(get_run_dir("mine")) == before
    assert not get_run_dir("mine", 2).exists()


def test_run_on_environment_that_was_edited_since_is_not_done(run_sweep):
    path = run_training(rud_td3, get_run_dir("rud_td3")) / "config.json"
    path.write_text(json.dumps(read_config(path.parent) | {"environment": "an earlier hash"}))
    status, output = run_sweep(build_line("rud_td3"))
    assert (status, "other code than the environment has now" in output) == (1, True)


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_released_sweep_is_migrated_only_where_it_goes_on(version, run_sweep):
    before = snapshot_directory(copy_fixture_run(rud_td3, get_run_dir("rud_td3"), version))
    assert run_sweep(build_line("rud_td3", steps=20))[0] == 0
    assert snapshot_directory(get_run_dir("rud_td3")) == before
    status, output = run_sweep(build_line("rud_td3"))
    assert (status, "migrated at step 32" in output) == (0, True), output
    assert read_eval_rows(get_run_dir("rud_td3"))[-1]["step"] == "60"


def test_fork_of_69f1bb9_still_sweeps_and_is_extended_by_its_own_script(run_sweep):
    script = create_modified_script("old_continuous.py", "nn.ReLU(", "nn.ELU(", of=FORMAT_2_SCRIPT)
    run_training(script, get_run_dir("old"), total_timesteps=40)
    assert run_sweep(build_line("old"))[0] == 0
    assert read_config(get_run_dir("old"))["format"] == 2
    assert are_weights_equal(get_run_dir("old"), run_training(script, Path("uninterrupted")))
    assert "1 done" in run_sweep(build_line("old"))[1]


def test_last_lines_name_warnings_and_failures(run_sweep):
    status, output = run_sweep(
        build_line("rud_td3", env_id="edge_case_envs:WarningEnv-v0", steps=6),
        build_line("rud_td3", env_id="Absent-v0"),
    )
    assert status == 1
    assert output.splitlines()[-4:] == [
        "These runs have warnings:",
        f"  edge_case_envs-WarningEnv-v0__rud_td3__F4__seed1: the gearbox is hot | {UNTRAINED_WARNING}",
        "These runs failed:",
        f"  Absent-v0__rud_td3__F4__seed1: {Path.cwd()}/runs/logs/Absent-v0__rud_td3__F4__seed1.log",
    ]


@pytest.mark.parametrize(
    ("last_line", "has_mps", "must_wait"),
    [("CUDA error: an illegal access", True, True), ("CUDA error", False, False), ("error: NaN", True, False)],
)
def test_gpu_fault_under_mps_delays_waiting_runs(last_line, has_mps, must_wait):
    jobs = build_test_jobs(*(build_line(seed=seed) for seed in range(3)))
    jobs[0].command = ["sh", "-c", f"echo {last_line}; exit 1"]
    jobs[1].command = ["sh", "-c", "while [ ! -e release ]; do sleep 0.05; done"]
    jobs[2].command = ["true"]
    queue = local.LocalScheduler(jobs, 8, {"GPU-a": 2}, {}, has_mps)
    queue.launch_ready_jobs()
    queue.running[jobs[0]].wait()
    queue.reap_finished_jobs()
    queue.launch_ready_jobs()
    waiting_jobs = list(queue.waiting)
    Path("release").touch()
    queue.run()
    assert (waiting_jobs, set(queue.done)) == (jobs[2:] if must_wait else [], set(jobs[1:]))


def test_stack_groups_seeds_of_each_stackable_setting():
    lines = [build_line(name, seed) for seed in (1, 2, 3) for name in ("td3", "rud_sac")]
    jobs, messages = stacks.group_into_stacks(build_test_jobs(*lines, grid="tau=0.1,0.2"), 2)
    assert [(job.script.ALGORITHM, job.args.tau, [run.args.seed for run in job.runs]) for job in jobs] == [
        *[("td3", 0.1, [1, 2]), ("td3", 0.2, [1, 2])],
        *[("rud_sac", tau, [seed]) for seed in (1, 2) for tau in (0.1, 0.2)],
        *[(name, tau, [3]) for name in ("td3", "rud_sac") for tau in (0.1, 0.2)],
    ]
    assert [message.split(",")[0] for message in messages] == ["rud_sac runs one seed at a time"]
    assert "--run-name=toy_envs-Reach-v0__td3__F1__tau=0.2" in jobs[1].command
    assert list(map(slurm.count_task_cpus, jobs[1:3])) == [2, 1]


def test_unfinished_stack_resumes_with_its_recorded_seeds(run_sweep):
    assert run_sweep(*(build_line("rud_td3", seed, steps=40) for seed in (1, 2)), stack=5)[0] == 0
    status, output = run_sweep(*(build_line("rud_td3", seed) for seed in (2, 3)))
    assert status == 0, output
    run_dirs = [get_run_dir("rud_td3", seed) for seed in (1, 2, 3)]
    assert [read_config(run_dir).get("stacked_seeds") for run_dir in run_dirs] == [[1, 2], [1, 2], None]
    assert [read_eval_rows(run_dir)[-1]["step"] for run_dir in run_dirs] == ["60"] * 3
    assert "3 runs, 3 done" in run_sweep(*(build_line("rud_td3", seed) for seed in (1, 2, 3)), stack=3)[1]
