"""Running a list of commands, here or on Slurm. benchmark.sh makes the list."""
