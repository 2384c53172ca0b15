"""benchmark.sh, from its suites to the real scripts."""

import collections
import itertools
import os
import re
import shlex
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from processes import SUBPROCESS_ENV, is_process_alive, run_command, wait_until
from project import MUJOCO_ENV_IDS, ROOT
from run_files import are_weights_equal, read_eval_rows

from rud_tools.report import paper
from rud_tools.sweep import local

BASH = os.environ.get("RUD_TEST_BASH", "bash")
OVERRIDES = ("ENVS", "SEEDS", "FRAMES", "ALGOS", "STEPS", "JOBS", "RUNS_DIR", "PYTHON", "GRID", "MPS")
SMALL_RUN_FLAGS = shlex.split("--hidden-sizes 8 8 --eval-episodes 1 --eval-frequency 100 --no-cuda")


def build_environment(**variables):
    clean = {name: value for name, value in SUBPROCESS_ENV.items() if name not in OVERRIDES}
    return clean | {"RUNS_DIR": "my runs", "PYTHON": sys.executable, "JOBS": "2"} | variables


def run_benchmark_script(*argv, **variables):
    return run_command([BASH, ROOT / "benchmark.sh", *argv], env=build_environment(**variables))


def read_planned_commands(*argv, **variables):
    """The script and the flags of each command."""
    return parse_planned_commands(run_benchmark_script("--dry-run", *argv, **variables))


def parse_planned_commands(result):
    assert result.returncode == 0, result.stderr
    commands = [shlex.split(line) for line in result.stdout.splitlines()]
    return [{"script": Path(c[1]).stem[:-11]} | dict(itertools.pairwise([*c[2:], ""])) for c in commands]


def test_paper_is_225_runs_each_once_with_seeds_outermost_and_its_suites_share_them():
    result = run_benchmark_script("--dry-run")
    runs = parse_planned_commands(result)
    counts = {"rud_td3": 110, "td3": 30, "ddpg": 30, "ppo": 30, "rud_ddpg": 25}
    assert collections.Counter(run["script"] for run in runs) == counts
    assert len({run["--run-dir"] for run in runs}) == 225
    assert [run["--seed"] for run in runs] == sorted("12345" * 45)
    assert {run["--env-id"] for run in runs} == set(MUJOCO_ENV_IDS)  # which test_environments.py trains on
    assert {(run["--threads"], run["--total-timesteps"]) for run in runs} == {("1", "1000000")}
    assert not list(Path().iterdir())
    assert {run["script"] for run in runs if "--no-cuda" in run} == {"ppo"}
    assert "225 runs, 0 done" in result.stderr
    assert "benchmark.sh quick" in result.stderr

    suites = {suite: read_planned_commands(suite) for suite in ("compare", "ablation", "sweep")}
    assert [len(suite_runs) for suite_runs in suites.values()] == [120, 50, 120]
    suite_dirs = {run["--run-dir"] for suite_runs in suites.values() for run in suite_runs}
    assert suite_dirs == {run["--run-dir"] for run in runs}
    for run in suites["compare"] + suites["ablation"]:
        if "rud" in run["script"]:
            assert int(run["--fixed-frames"]) == paper.get_fixed_frames(run["script"], run["--env-id"])
    assert {int(run.get("--fixed-frames", 625)) for run in suites["sweep"]} == set(paper.SWEEP_FIXED_FRAMES)


def test_default_job_count_ignores_omp_num_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert local.get_cpu_count() == len(os.sched_getaffinity(0))


def test_papers_baseline_has_its_own_suite_directories_and_warm_ups():
    everything = read_planned_commands("paper-baseline")
    runs = [run for run in everything if run["script"] == "td3"]
    others = {
        (run["script"], "--no-cuda" in run, "--batch-size" in run) for run in everything if run not in runs
    }
    assert (len(runs), len(everything), others) == (30, 60, {("baselines_ddpg", True, False)})
    assert {(run["script"], run["--learning-rate"], run["--batch-size"]) for run in runs} == {
        ("td3", "1e-3", "100")
    }
    warm_ups = {run["--env-id"]: run["--learning-starts"] for run in runs}
    assert warm_ups == {
        env_label: str(paper.get_baseline_args(env_label)["learning_starts"]) for env_label in MUJOCO_ENV_IDS
    }
    assert warm_ups == dict.fromkeys(MUJOCO_ENV_IDS, "1000") | {"HalfCheetah-v4": "10000", "Ant-v4": "10000"}
    assert {Path(run["--run-dir"]).parent.name for run in everything} == {"paper-baseline"}


def test_blocks_is_five_values_of_f_on_three_short_environments_with_twenty_seeds():
    runs = read_planned_commands("blocks", RUNS_DIR="")
    assert len({run["--run-dir"] for run in runs}) == 300
    assert {(run["--env-id"], run["--total-timesteps"]) for run in runs} == {
        ("HalfCheetah-v4", "100000"),
        ("InvertedDoublePendulum-v4", "60000"),
        ("Hopper-v4", "300000"),
    }
    assert {int(run["--fixed-frames"]) for run in runs} == {1, 50, 250, 1250, 5000}
    assert {(run["--hidden-sizes"], run["--learning-rate"], run["--eval-episodes"]) for run in runs} == {
        ("64", "1e-3", "5")
    }
    assert {Path(run["--run-dir"]).parent.name for run in runs} == {"blocks"}


def test_quick_has_all_five_methods_and_root_of_its_own():
    runs = read_planned_commands("quick", RUNS_DIR="")
    assert (len(runs), len({run["script"] for run in runs})) == (14, 5)
    assert {Path(run["--run-dir"]).parent.name for run in runs} <= {"quick"}


def test_variables_override_suite():
    runs = read_planned_commands(
        "sweep", ENVS="m:n/A-v0", SEEDS="0, 7 7", FRAMES="5,6", ALGOS="rud_ddpg,ppo", STEPS="90"
    )
    names = ["m-n-A-v0__rud_ddpg__F5", "m-n-A-v0__rud_ddpg__F6", "m-n-A-v0__ppo__T90"]
    assert [run["--run-dir"] for run in runs] == [
        f"{Path.cwd()}/my runs/{n}__seed{s}" for s in (0, 7) for n in names
    ]
    assert len(read_planned_commands(ALGOS="rud_ddpg")) == 25


@pytest.mark.parametrize(
    ("arguments", "variables"),
    [
        (["papr"], {}),
        (["quick", "sweep"], {}),
        (["--", "--seed", "3"], {}),
        ([], {"SEEDS": "1..5"}),
        ([], {"SEEDS": ","}),
        ([], {"FRAMES": "0"}),
        ([], {"ALGOS": "sac"}),
        ([], {"ALGOS": "rud_sac"}),
        ([], {"STEPS": "1e6"}),
        ([], {"JOBS": "a[$(touch ran)]"}),
        ([], {"ENVS": "$(touch ran)"}),
        ([], {"PYTHON": "absent"}),
        ([], {"GRID": "tau=0.1"}),
    ],
)
def test_wrong_suite_or_value_gets_usage(arguments, variables):
    result = run_benchmark_script(*arguments, **variables)
    assert result.returncode == 2
    assert "usage:" in result.stderr
    assert not list(Path().iterdir())


def test_flags_reach_command_untouched():
    flags = ["--env-kwargs", """{"a b": "$(touch ran) `touch ran` ' * \\\\"}""", "--exp-name", "two\nlines"]
    variables = {
        "ALGOS": "td3",
        "SEEDS": "1",
        "RUNS_DIR": "$(touch ran) '*",
        "GRID": "wandb-entity=$(touch ran)",
    }
    argv = shlex.split(run_benchmark_script("quick", "--dry-run", "--", *flags, **variables).stdout)
    assert argv[-6:] == ["--wandb-entity", "$(touch ran)", *flags]
    assert not list(Path().iterdir())


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_stop_closes_every_simulator_and_leaves_no_stray_process(stop):
    argv = [BASH, ROOT / "benchmark.sh", "compare", "--", *SMALL_RUN_FLAGS]
    variables = build_environment(ENVS="edge_case_envs:SubprocessEnv-v0", ALGOS="td3", SEEDS="1 2 3")
    # A test runner started in the background ignores Ctrl-C, and bash would inherit that.
    with subprocess.Popen(
        argv, env=variables, preexec_fn=lambda: signal.signal(stop, signal.SIG_DFL)
    ) as driver:
        wait_until(lambda: len(list(Path().glob("my runs/*/eval.csv"))) == 2)
        driver.send_signal(stop)
    pids = [pid for path in Path().glob("server-*") for pid in path.name.split("-")[1:]]
    assert (driver.returncode, len(pids)) == (130, 4)
    assert not any(map(is_process_alive, pids))


def test_real_runs_end_in_report():
    result = run_benchmark_script(
        "quick", "--", *SMALL_RUN_FLAGS, ALGOS="rud_td3 ppo", FRAMES="10", SEEDS="1", STEPS="30"
    )
    assert result.returncode == 0, result.stderr
    assert "Finished runs: 2" in Path("my runs/report/report.md").read_text()


def test_report_finds_libraries_that_are_on_pythonpath_alone():
    """As with a cluster's modules, or pip install --target."""
    venv.create("bare", symlinks=True)
    variables = {"PYTHON": str(Path("bare/bin/python").absolute()), "PYTHONPATH": os.pathsep.join(sys.path)}
    result = run_benchmark_script(
        "quick", "--", *SMALL_RUN_FLAGS, ALGOS="rud_td3", FRAMES="10", SEEDS="1", STEPS="30", **variables
    )
    assert result.returncode == 0, result.stderr
    assert "Finished runs: 1" in Path("my runs/report/report.md").read_text()


def is_test_cluster():
    return "SLURM_CONF" in os.environ and "ClusterName=rudtest" in Path(os.environ["SLURM_CONF"]).read_text()


@pytest.mark.skipif(not is_test_cluster(), reason="needs the loopback cluster of .ci/slurm")
def test_requeued_slurm_task_resumes_from_its_checkpoint(tmp_path):
    def queue(*argv):
        return run_command(["squeue", "--noheader", "--array", "--partition=chosen", *argv]).stdout.split()

    flags = [*SMALL_RUN_FLAGS, "--learning-starts", "50", "--batch-size", "8"]
    variables = {
        "ENVS": "toy_envs:Reach-v0",
        "ALGOS": "rud_td3",
        "FRAMES": "50",
        "SEEDS": "1 2",
        "STEPS": "4000",
    }
    result = run_benchmark_script("compare", "--slurm", "--", *flags, SBATCH_PARTITION="chosen", **variables)
    assert result.returncode == 0, result.stderr
    assert "-m rud_tools report" in result.stdout
    env_label = result.stdout.split("Submitted batch job ")[1].split()[0] + "_0"
    run_dirs = [tmp_path / "my runs" / f"toy_envs-Reach-v0__rud_td3__F50__seed{seed}" for seed in (1, 2)]
    log = tmp_path / "my runs" / "logs" / f"{run_dirs[0].name}.log"

    wait_until(lambda: log.exists() and "steps/s" in log.read_text())
    assert run_command(["scontrol", "requeue", env_label]).returncode == 0
    wait_until(lambda: env_label in queue("--states=PENDING", "--format=%i"))
    # Slurm would hold a requeued job for two minutes.
    assert run_command(["scontrol", "update", f"JobId={env_label}", "StartTime=now"]).returncode == 0
    wait_until(lambda: not queue())

    assert [read_eval_rows(run_dir)[-1]["step"] for run_dir in run_dirs] == ["4000", "4000"]
    assert log.read_text().count("Starting") == log.read_text().count("Resuming") == 1
    assert int(re.search(r"Resuming .* at step (\d+)", log.read_text())[1]) > 0  # SIGTERM has saved.
    assert (log.parent / f"slurm-{env_label}.out").read_text().count("start  ") == 2
    run_benchmark_script("compare", "--", *flags, **variables | {"SEEDS": "1", "RUNS_DIR": "local"})
    uninterrupted = tmp_path / "local" / run_dirs[0].name
    assert are_weights_equal(run_dirs[0], uninterrupted)
    assert read_eval_rows(run_dirs[0]) == read_eval_rows(uninterrupted)


@pytest.mark.skipif(not is_test_cluster(), reason="needs the loopback cluster of .ci/slurm")
def test_pending_slurm_task_is_not_submitted_again_but_cancelled_one_is():
    def submit(seeds):
        result = run_benchmark_script(
            "compare", "--slurm", ENVS="Hopper-v4", ALGOS="td3", SEEDS=seeds, SBATCH_PARTITION="held"
        )
        assert result.returncode == 0, result.stderr
        return result.stderr, run_command(
            ["squeue", "-h", "--array", "--partition=held", "--format=%i"]
        ).stdout.split()

    _, first = submit("1 2")
    assert run_command(["scancel", first[0]]).returncode == 0
    output, second = submit("1 2 3")
    run_command(["scancel", "--partition=held"])
    assert "3 runs, 0 done, 1 in Slurm's queue, 2 to do" in output
    assert (len(first), len(second), first[1] in second) == (2, 3, True)
