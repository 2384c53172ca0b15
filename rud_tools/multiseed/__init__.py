"""Training several seeds of one script in one process, as a stack."""

STACKABLE_SCRIPTS = ("rud_td3", "td3", "rud_ddpg", "ddpg")
STACK_CHECKPOINT_NAME = "stack.pt"  # in the run directory of the stack's first seed
