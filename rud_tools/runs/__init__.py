"""Run directories: reading, identifying, migrating and resuming them."""
