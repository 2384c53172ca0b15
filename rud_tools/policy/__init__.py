"""Loading, evaluating and exporting trained policies."""

from rud_tools.policy.loading import Policy, load

__all__ = ["Policy", "load"]
