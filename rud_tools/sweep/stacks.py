"""STACK=K: grouping the seeds of one setting into jobs that run `rud_tools multiseed`."""

import collections
import dataclasses

from rud_tools.runs import provenance, scripts
from rud_tools.runs.reader import read_config
from rud_tools.sweep.conflicts import has_results
from rud_tools.sweep.plan import Job, build_tool_command


def group_into_stacks(jobs: list[Job], stack_size: int) -> tuple[list[Job], list[str]]:
    """Return the jobs to run, in the order of their first seeds, and the reasons why some stay single."""
    hyperparameters = collections.defaultdict(list)
    for job in jobs:
        hyperparameters[job.run_name].append(job)

    grouped_jobs = []
    messages = set()
    for setting_jobs in hyperparameters.values():
        script_name = scripts.parse_script_name(setting_jobs[0].path.name)
        reason = (
            "it uses --track" if setting_jobs[0].args.track else provenance.explain_unstackable(script_name)
        )
        if reason and stack_size > 1:
            messages.add(f"{script_name} runs one seed at a time, because {reason}.")
        grouped_jobs += group_seeds(setting_jobs, 1 if reason else stack_size)

    order = {job: index for index, job in enumerate(jobs)}
    return sorted(grouped_jobs, key=lambda job: order[job.runs[0]]), sorted(messages)


def group_seeds(jobs: list[Job], stack_size: int) -> list[Job]:
    """Group the jobs of one setting. A run that has started keeps its recorded seeds, or stays single."""
    started_jobs = [job for job in jobs if has_results(job.run_dir)]
    recorded_stacks = {tuple(read_config(job.run_dir).get("stacked_seeds", ())) for job in started_jobs} - {()}
    stacked_seeds = {seed for seeds in recorded_stacks for seed in seeds}
    single_jobs = [job for job in started_jobs if job.args.seed not in stacked_seeds]
    new_jobs = [job for job in jobs if job not in started_jobs and job.args.seed not in stacked_seeds]

    stacks = [
        build_stack_job([job for job in jobs if job.args.seed in seeds], seeds) for seeds in recorded_stacks
    ]
    for start in range(0, len(new_jobs), stack_size):
        members = new_jobs[start : start + stack_size]
        seeds = tuple(job.args.seed for job in members)
        stacks.append(build_stack_job(members, seeds) if len(members) > 1 else members[0])
    return single_jobs + stacks


def build_stack_job(members: list[Job], seeds: tuple[int, ...]) -> Job:
    """Return a job that has the name and the log of its first member."""
    first = members[0]
    script_argv = first.command[2:]
    for flag in ("--seed", "--run-dir"):
        index = script_argv.index(flag)
        del script_argv[index : index + 2]

    command = [
        *build_tool_command("multiseed"),
        scripts.parse_script_name(first.path.name),
        "--seeds",
        *map(str, seeds),
    ]
    command += [f"--runs-dir={first.runs_dir}", f"--run-name={first.run_name}", "--", *script_argv]
    return dataclasses.replace(first, command=command, members=members)
