"""The sweep. It reads benchmark.sh's lines from stdin, and passes the arguments after -- to every script."""

import argparse
import contextlib
import shlex
import shutil
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from rud_tools import ToolError
from rud_tools.runs import scripts
from rud_tools.runs.migrate import migrate_if_outdated
from rud_tools.runs.reader import read_run, summarize_warnings
from rud_tools.sweep import gpus, local, slurm, stacks
from rud_tools.sweep.conflicts import ConflictChecker, read_last_step
from rud_tools.sweep.plan import Job, build_jobs, build_tool_command


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", required=True)
    parser.add_argument("--runs-dir", type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--subdirectory", default="")
    parser.add_argument("--grid", default="")
    parser.add_argument("--jobs", type=int, default=0, help="0 takes the cores, and what each GPU has room for")
    parser.add_argument("--stack", type=int, default=1, help="the maximum number of seeds in one process")
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("--slurm", action="store_true")
    parser.add_argument("script_argv", nargs="*")
    return parser.parse_args()


def print_stderr(text: str) -> None:
    if text:
        print(text, file=sys.stderr, flush=True)


def run_sweep(options: argparse.Namespace, jobs: list[Job], exit_stack: contextlib.ExitStack) -> bool:
    """Return True if every job and the report succeeded."""
    pending_runs, conflicts = find_pending_runs(options, jobs)
    slots = options.jobs or local.get_cpu_count()
    allocation = gpus.GpuAllocation({}, {}, False, "")
    if not options.slurm and not conflicts and any(job.args.cuda for job in pending_runs):
        allocation = gpus.allocate_gpus(exit_stack, slots, options.dry_run)
        allocation.runs.update(dict.fromkeys(allocation.runs, slots) if options.jobs else {})
        limits = [f"\n  {gpu}: up to {max_runs} at once" for gpu, max_runs in allocation.runs.items()]
        print_stderr(allocation.note + "".join(limits))
    if options.suite == "paper":
        print_stderr("For a trial of about ten minutes: bash benchmark.sh quick")
    print_stderr(f"Runs and logs are in {options.runs_dir}")

    pending_jobs, messages = stacks.group_into_stacks(pending_runs, options.stack)
    print_stderr("\n".join(messages))
    if options.dry_run:
        print(*(f"{shlex.join(job.command)}\n" for job in pending_jobs), sep="", end="")
    if conflicts:
        raise ToolError(
            "these directories hold other runs than the sweep's, so nothing was started. Choose another "
            "RUNS_DIR, or move them.\n"
            + "\n".join(f"  {job.run_dir} {reason}" for job, reason in conflicts.items())
        )
    if options.dry_run:
        return True

    failures = migrate_jobs(pending_jobs)
    pending_jobs = [job for job in pending_jobs if job not in failures]
    report_command = [
        *build_tool_command("report"),
        str(options.runs_dir),
        "--out",
        str(options.runs_dir / "report"),
    ]
    is_reported = True
    if options.slurm:
        slurm.submit_jobs(pending_jobs, options.runs_dir / "logs", options.jobs)
        print(f"When the runs have ended, build the report with:\n{shlex.join(report_command)}")
    else:
        queue = local.LocalScheduler(
            pending_jobs, slots, allocation.runs, allocation.environment, allocation.has_mps
        )
        queue.run()
        exit_stack.close()
        failures |= {job: str(job.log) for job in queue.failed}
        is_reported = build_report(report_command)
    print_warnings(jobs)
    if failures:
        print_stderr(
            "These runs failed:\n" + "\n".join(f"  {job.title}: {reason}" for job, reason in failures.items())
        )
    return is_reported and not failures


def find_pending_runs(options: argparse.Namespace, jobs: list[Job]) -> tuple[list[Job], dict[Job, str]]:
    """Return the runs to start or resume, and the reason for each that conflicts with its run directory."""
    conflict_checker = ConflictChecker()
    conflicts = {job: reason for job in jobs if (reason := conflict_checker.find_conflict(job))}
    for job in jobs:
        job.start_step = read_last_step(job.run_dir)
    pending_runs = [job for job in jobs if job not in conflicts and job.start_step < job.args.total_timesteps]
    counts = f"{len(jobs)} runs, {len(jobs) - len(pending_runs) - len(conflicts)} done"
    if options.slurm and (queued_runs := slurm.get_queued_jobs(pending_runs)):
        pending_runs = [job for job in pending_runs if job not in queued_runs]
        counts += f", {len(queued_runs)} in Slurm's queue"
    print_stderr(f"{options.suite}: {counts}, {len(pending_runs)} to do.")
    return pending_runs, conflicts


def migrate_jobs(jobs: list[Job]) -> dict[Job, str]:
    """Migrate the single runs of earlier releases, and return the reason for each failure."""
    failures = {}
    for job in jobs:
        try:
            if not job.members and (message := migrate_if_outdated(job.run_dir, job.path)):
                print(f"{job.name}: {message}", flush=True)
        except (ToolError, OSError) as error:
            failures[job] = f"it could not be migrated: {error}"
    return failures


def build_report(command: list[str]) -> bool:
    if all(map(find_spec, ["matplotlib", "pandas", "scipy"])):
        return subprocess.run(command, check=False).returncode == 0
    print(f"To build the report, run pip install '.[tools]' in {scripts.SCRIPTS_DIR}, and then:")
    print(shlex.join(command))
    return True


def print_warnings(jobs: list[Job]) -> None:
    lines = []
    for job in jobs:
        with contextlib.suppress(ToolError):
            if warnings := read_run(job.run_dir, []).warnings:
                lines.append(f"  {job.name}: {summarize_warnings(warnings)}")
    if lines:
        print_stderr("These runs have warnings:\n" + "\n".join(lines))


def main() -> int:
    options = parse_options()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as nohup leaves SIGHUP
            signal.signal(number, signal.default_int_handler)
    try:
        if options.slurm and not options.dry_run and not shutil.which("sbatch"):
            raise ToolError("--slurm needs sbatch, which is not on PATH.")
        lines = [line for line in sys.stdin if line.strip()]
        jobs = build_jobs(lines, options.grid, options.script_argv, options.runs_dir, options.subdirectory)
    except ToolError as error:
        print_stderr(f"error: {error}\nFor the usage: bash benchmark.sh --help")
        return 2
    try:
        with contextlib.ExitStack() as stack:
            return 0 if run_sweep(options, jobs, stack) else 1
    except (ToolError, OSError) as error:
        print_stderr(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        print_stderr("Stopped. The same command resumes.")
        return 130


if __name__ == "__main__":
    sys.exit(main())
