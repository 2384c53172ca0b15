PYTHON ?= python3
BIN := .venv/bin
TABLES := sed '/^Data:/d; /^\#\# Learning curves/,$$d'

.PHONY: setup demo test lint results sync release

setup: .venv/requirements.done

demo: setup
	$(BIN)/python rud_td3_continuous.py --env-id InvertedDoublePendulum-v4 --total-timesteps 60000 \
		--fixed-frames 250 --hidden-sizes 64 64 --learning-rate 1e-3 --learning-starts 1000 \
		--eval-frequency 5000 --threads 1 --no-cuda --exp-name demo

test: .venv/requirements-dev.done
	$(BIN)/python -m pytest -q -n 2

lint: .venv/requirements-dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/shellcheck benchmark.sh .ci/run .ci/slurm

# Only what a page shows or links is kept, because each new figure stays in git's history.
results: setup
	$(BIN)/python -m rud_tools report results/runs --out build/report
	$(TABLES) build/report/report.md >results/report/report.md
	cd build/report && cp summary.csv figure1.png figure2_close_up.png figure4.png figure5.png ../../results/report
	$(BIN)/python -m rud_tools report results/blocks --smooth 3 --plain --out build/blocks
	$(TABLES) build/blocks/report.md >results/report/blocks.md
	cp build/blocks/curves.png results/report/blocks.png
	cp build/blocks/curve_mean_fixed_frames.png results/report
	$(BIN)/python -m rud_tools report results/recipes --out build/recipes
	$(TABLES) build/recipes/report.md >results/report/recipes.md

sync:
	$(PYTHON) -m dev.sync

release: .venv/requirements-dev.done
	$(BIN)/python -m dev.release

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.done: %.txt requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install -r $<
	touch $@
