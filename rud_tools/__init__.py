"""The tools around the training scripts: sweeps, stacks, reports, trained policies and benchmarks."""


class ToolError(Exception):
    """An error whose message names the cause and the fix. The command line prints it without a traceback."""
