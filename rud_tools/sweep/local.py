"""Running jobs in parallel on this machine."""

import contextlib
import math
import os
import subprocess
import time
from typing import Any

from rud_tools.runs.status import format_duration
from rud_tools.sweep.conflicts import read_last_step
from rud_tools.sweep.plan import Job

PROGRESS_INTERVAL_SECONDS = 60
SHUTDOWN_TIMEOUT_SECONDS = 15  # after a second Ctrl-C; the parallel script's workers get 10


def get_cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def has_cuda_error(job: Job) -> bool:
    """Return True unless the job's log ends with an error message of the script that is not about CUDA."""
    last_lines = job.log.read_text(encoding="utf-8", errors="replace").splitlines()[-3:]
    has_own_error = any(line.startswith("error:") for line in last_lines)
    return not has_own_error or any("CUDA" in line or "GPU" in line for line in last_lines)


class LocalScheduler:
    """Starts jobs in their order, as cores and GPUs become available."""

    def __init__(
        self,
        jobs: list[Job],
        slots: int,
        gpus: dict[str, int],
        environment: dict[str, str],
        has_mps: bool = False,
    ) -> None:
        self.slots = slots
        self.gpus = gpus  # the maximum number of jobs on each
        self.environment = environment
        self.has_mps = has_mps
        # After a GPU fault, the MPS server rejects new clients until all of the affected ones have exited.
        self.draining_gpus: set[str] = set()
        self.waiting = list(jobs)
        self.running: dict[Job, subprocess.Popen] = {}
        self.gpu_by_job: dict[Job, str] = {}  # of those that are running
        self.done: list[Job] = []
        self.failed: list[Job] = []
        self.start_time = self.last_progress_time = time.monotonic()

    def run(self) -> None:
        try:
            while self.waiting or self.running:
                self.launch_ready_jobs()
                time.sleep(0.1)
                self.reap_finished_jobs()
                if time.monotonic() - self.last_progress_time > PROGRESS_INTERVAL_SECONDS:
                    self.print_progress("")
        finally:
            self.stop()

    def stop(self) -> None:
        """Send SIGTERM, so that runs save. On a second Ctrl-C, send it again, and then kill what is left."""
        try:
            for process in self.running.values():
                process.terminate()
            if self.running:
                with contextlib.suppress(OSError):
                    print("Waiting for the runs to save. Ctrl-C stops them at once.", flush=True)
            for process in self.running.values():
                process.wait()
        except KeyboardInterrupt:
            deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
            for process in self.running.values():
                process.terminate()
            for process in self.running.values():
                with contextlib.suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
                    process.wait(deadline - time.monotonic())
                process.kill()

    def launch_ready_jobs(self) -> None:
        for job in list(self.waiting):
            if self.running and sum(other.cores for other in [job, *self.running]) > self.slots:
                return  # Strict order keeps a job that needs many cores from starving.
            environment = os.environ | self.environment
            if self.gpus and job.args.cuda:
                gpu = self.select_gpu()
                if gpu is None:
                    continue
                self.gpu_by_job[job] = environment["CUDA_VISIBLE_DEVICES"] = gpu
            job.log.parent.mkdir(parents=True, exist_ok=True)
            with job.log.open("ab") as log:
                # In its own process group, a run gets only the sweep's signal at Ctrl-C, and can save.
                streams: Any = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                self.running[job] = subprocess.Popen(job.command, env=environment, process_group=0, **streams)
            self.waiting.remove(job)
            self.print_progress(f"start  {job.title}")

    def select_gpu(self) -> str | None:
        """Return the least loaded GPU that can take another job."""
        busy_gpus = list(self.gpu_by_job.values())
        self.draining_gpus &= set(busy_gpus)
        loads = {gpu: busy_gpus.count(gpu) / max_jobs for gpu, max_jobs in self.gpus.items()}
        available = [gpu for gpu, load in loads.items() if load < 1 and gpu not in self.draining_gpus]
        return min(available, key=loads.__getitem__, default=None)

    def reap_finished_jobs(self) -> None:
        for job, process in list(self.running.items()):
            if process.poll() is not None:
                del self.running[job]
                gpu = self.gpu_by_job.pop(job, None)
                if gpu and process.returncode and self.has_mps and has_cuda_error(job):
                    self.draining_gpus.add(gpu)
                (self.failed if process.returncode else self.done).append(job)
                self.print_progress(f"FAILED {job.title}" if process.returncode else f"done   {job.title}")

    def estimate_remaining_seconds(self) -> float:
        """Extrapolate the throughput that this sweep has had so far."""
        running = [run for job in self.running for run in job.runs]
        waiting = [run for job in self.waiting for run in job.runs]
        steps = {run: run.args.total_timesteps for job in self.done for run in job.runs}
        steps |= {run: max(read_last_step(run.run_dir), run.start_step) for run in running}
        collected = sum(step - job.start_step for job, step in steps.items())
        left = sum(job.args.total_timesteps - steps.get(job, job.start_step) for job in running + waiting)
        return (time.monotonic() - self.start_time) * left / collected if collected else math.nan

    def print_progress(self, event: str) -> None:
        self.last_progress_time = time.monotonic()
        seconds = self.estimate_remaining_seconds()
        counts = f"{len(self.done)} done, {len(self.running)} running, {len(self.failed)} failed"
        left = "time left unknown" if math.isnan(seconds) else f"{format_duration(seconds)} left"
        print(f"[{counts}, {len(self.waiting)} waiting; {left}] {event}".rstrip(), flush=True)
