"""Submitting jobs to Slurm, as arrays that it may requeue."""

import os
import re
import shlex
import subprocess
import tempfile
from pathlib import Path

from rud_tools import ToolError
from rud_tools.sweep.plan import Job

ARRAY_SIZE = 1000  # By default Slurm allows 1,001 indices.


def count_task_cpus(job: Job) -> int:
    """A stack that may use a GPU gets a CPU for each worker, because its environments then limit its speed."""
    return len(job.members) if job.members and job.args.cuda else job.cores


def submit_jobs(jobs: list[Job], logs: Path, max_concurrent: int) -> None:
    """Submit an array for each number of CPUs, which all the tasks of an array share."""
    output = str(logs).replace("%", "%%") + "/slurm-%A_%a.out"
    limit = f"%{max_concurrent}" if max_concurrent else ""
    for cores in sorted(set(map(count_task_cpus, jobs))):
        matching = [job for job in jobs if count_task_cpus(job) == cores]
        for first in range(0, len(matching), ARRAY_SIZE):
            array = matching[first : first + ARRAY_SIZE]
            with tempfile.NamedTemporaryFile("w", errors="surrogateescape") as file:
                file.write(build_sbatch_script(array, cores))
                file.flush()
                command = ["sbatch", f"--array=0-{len(array) - 1}{limit}", f"--output={output}", file.name]
                result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
            print(result.stdout, end="", flush=True)
            if result.returncode:
                raise ToolError("sbatch rejected the jobs. Its message is above.")
            for number in re.findall(r"Submitted batch job (\d+)", result.stdout):
                for index, job in enumerate(array):
                    for run in job.runs:
                        run.log.with_suffix(".slurm").write_text(f"{number}_{index}")


def get_queued_jobs(jobs: list[Job]) -> list[Job]:
    """Return the jobs whose latest task is still pending or running."""
    tasks = {job: path.read_text() for job in jobs if (path := job.log.with_suffix(".slurm")).exists()}
    if not tasks:
        return []
    command = ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i"]
    all_values = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=all_values, check=False)
    if result.returncode:
        raise ToolError("squeue failed, so it is unknown which runs are still queued. Nothing was submitted.")
    return [job for job, task in tasks.items() if task in result.stdout.split()]


def build_sbatch_script(jobs: list[Job], cores: int) -> str:
    """Return a script that holds every command, so that a requeued task does not depend on this process."""
    lines = [
        "#!/usr/bin/env bash",
        f"#SBATCH --job-name=rud --cpus-per-task={cores} --requeue --open-mode=append",
        "case $SLURM_ARRAY_TASK_ID in",
    ]
    for index, job in enumerate(jobs):
        job.log.parent.mkdir(parents=True, exist_ok=True)
        name = shlex.quote(job.title)
        log = shlex.quote(str(job.log))
        lines.append(f"{index}) name={name} log={log} command=({shlex.join(job.command)}) ;;")
    lines += [
        "esac",
        'echo "start  $name"',
        # At a time limit or a requeue, Slurm sends SIGTERM to every process, and kills the rest once this shell
        # exits. With a trap, the shell waits until the run has saved.
        "trap : TERM",
        '"${command[@]}" </dev/null >>"$log" 2>&1 || { echo "FAILED $name: $log" && exit 1; }',
        'echo "done   $name"',
    ]
    return "\n".join(lines) + "\n"
