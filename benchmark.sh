#!/usr/bin/env bash
# The paper's experiments, as loops. rud_tools/sweep runs them, and docs/benchmark.md explains them.
# shellcheck disable=SC2153,SC2317,SC2329 # The overrides come from outside, and suites are called by name.
set -ef -o pipefail # Keep this file compatible with macOS's bash 3.2.

locomotion_envs="Ant-v4 Hopper-v4 HalfCheetah-v4 Walker2d-v4"
pendulum_envs="InvertedDoublePendulum-v4 InvertedPendulum-v4"

compare() { print_run_commands "$locomotion_envs $pendulum_envs" "rud_td3 td3 ddpg ppo"; }
ablation() { print_run_commands "$locomotion_envs InvertedDoublePendulum-v4" "rud_ddpg ddpg"; }
sweep() { print_run_commands "$locomotion_envs" "rud_td3 td3" "625 1250 2500 5000 10000"; }
paper() { compare && ablation && sweep; }
paper-baseline() { print_run_commands "$locomotion_envs $pendulum_envs" "td3 baselines_ddpg"; }
blocks() { print_run_commands "HalfCheetah-v4 InvertedDoublePendulum-v4 Hopper-v4" rud_td3 "1 50 250 1250 5000"; }
quick() { print_run_commands InvertedPendulum-v4 "rud_td3 td3 rud_ddpg ddpg ppo" "250 1000"; }

# print_run_commands ENVS METHODS [FRAMES]: a line for each run of $seed. A script without blocks runs once, whatever F is.
print_run_commands() {
  local selected_methods=${methods:-$2}
  [[ $suite != paper ]] || selected_methods=$2 # There ALGOS picks from the paper's runs, and adds none.
  for env in ${envs:-$1}; do
    for method in $selected_methods; do
      name=${method%:*} algorithm=${method#*:} # A fork keeps the ALGORITHM of the script that it copied.
      [[ -z $methods || " $methods" == *" $name:"* ]] || continue
      for f in ${frames:-${3:-$(get_paper_fixed_frames)}}; do
        echo "$name --env-id $env --seed $seed --total-timesteps ${STEPS:-$(get_total_timesteps)} --fixed-frames $f $(get_suite_flags)"
      done
    done
  done
}

get_paper_fixed_frames() {
  case $algorithm:$env in
    rud_td3*:HalfCheetah-v* | rud_td3*:Walker2d-v*) echo 2500 ;;
    *) echo 1250 ;;
  esac
}

get_total_timesteps() {
  case $suite:$env in
    quick:*) echo 35000 ;;
    blocks:InvertedDoublePendulum-v*) echo 60000 ;;
    blocks:Hopper-v*) echo 300000 ;;
    blocks:*) echo 100000 ;;
    *) echo 1000000 ;;
  esac
}

get_suite_flags() {
  local small="--hidden-sizes 64 64 --eval-frequency 1000 --eval-episodes 5"
  local baseline="--learning-rate 1e-3 --batch-size 100"
  case $suite:$algorithm:$env in
    paper-baseline:*td3*:HalfCheetah-v* | paper-baseline:*td3*:Ant-v*) echo "$baseline --learning-starts 10000" ;;
    paper-baseline:*td3*:*) echo "$baseline --learning-starts 1000" ;;
    blocks:*) echo "--hidden-sizes 64 64 --learning-rate 1e-3 --eval-episodes 5" ;;
    quick:ppo:*) echo "$small --num-steps 500 --num-minibatches 8 --no-cuda" ;;
    quick:*ddpg:*) echo "$small" ;;
    quick:*) echo "$small --learning-starts 1000 --learning-rate 1e-3" ;;
    *:ppo:* | *:baselines_ddpg:*) echo "--no-cuda" ;; # Their networks are too small to gain from a GPU.
  esac
}

help="usage: bash benchmark.sh [paper|compare|ablation|sweep|paper-baseline|blocks|quick] [--dry-run] [--slurm] [-- script flags]
Variables override the suite. Lists are separated by spaces or commas.
  ENVS, SEEDS, FRAMES (values of F), ALGOS (each NAME has a NAME_continuous.py here), STEPS, JOBS, RUNS_DIR, PYTHON
  STACK=K trains up to K seeds of one setting in one process
  MPS=0 shares a GPU without NVIDIA's Multi-Process Service
  GRID='learning-rate=1e-4,1e-3 tau=0.005,0.02' runs every combination"
exit_with_usage() { printf 'error: %s\n%s\n' "$1" "$help" >&2 && exit 2; }
# validate_variable NAME PATTERN MEANING: a variable that is set holds one or more values, which all match.
validate_variable() {
  local list="^[[:space:],]*($2)([[:space:],]+($2))*[[:space:],]*\$"
  [[ -z ${!1} || ${!1} =~ $list ]] || exit_with_usage "$1 must be $3, not '${!1}'"
}

suite='' options=()
while (($#)) && [[ $1 != -- ]]; do
  case $1 in
    paper | compare | ablation | sweep | paper-baseline | blocks | quick) [[ -z $suite ]] || exit_with_usage "choose one suite"; suite=$1 ;;
    --dry-run | --slurm) options+=("$1") ;;
    -h | --help) echo "$help" && exit ;;
    *) exit_with_usage "unknown suite or option: $1" ;;
  esac
  shift
done
validate_variable ENVS '[[:alnum:]_][[:alnum:]_.:/-]*' "Gymnasium ids"
validate_variable MPS '[01]' "0 or 1"
validate_variable SEEDS '0|[1-9][0-9]*' "non-negative integers"
validate_variable FRAMES '[1-9][0-9]*' "positive integers"
[[ ${STEPS:-1} =~ ^[1-9][0-9]*$ && ${JOBS:-1} =~ ^[1-9][0-9]*$ ]] || exit_with_usage "STEPS and JOBS must be positive integers"
[[ ${STACK:-1} =~ ^[1-9][0-9]*$ ]] || exit_with_usage "STACK must be a positive integer, not '$STACK'"

script_dir=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd)
[[ $PYTHON || ! -x $script_dir/.venv/bin/python ]] || PYTHON=$script_dir/.venv/bin/python
command -v "${PYTHON:=python3}" >/dev/null || exit_with_usage "there is no Python at '$PYTHON': run make setup, or set PYTHON"
export PYTHONPATH=$script_dir${PYTHONPATH:+:$PYTHONPATH}

suite=${suite:-paper} envs=${ENVS//,/ } frames=${FRAMES//,/ } seeds=${SEEDS//,/ }
methods=$("$PYTHON" -P -m rud_tools.sweep.algorithms "$ALGOS") || exit_with_usage "ALGOS must name scripts in $script_dir"
for method in $methods; do
  [[ $suite != paper || $method =~ ^((rud_)?(td3|ddpg)|ppo): ]] || exit_with_usage "${method%:*} is not in the paper: choose a suite"
done
case $suite in
  quick) seeds=${seeds:-1 2} runs_dir=${RUNS_DIR:-$script_dir/runs/quick} ;;
  blocks) seeds=${seeds:-$(seq 20)} runs_dir=${RUNS_DIR:-$script_dir/runs/blocks} ;;
  *) seeds=${seeds:-1 2 3 4 5} runs_dir=${RUNS_DIR:-$script_dir/runs/paper} ;;
esac
[[ $suite != paper-baseline ]] || options+=(--subdirectory=paper-baseline) # The other suites' TD3 runs have the same names.

# Seeds are the outer loop, so that a sweep stopped early still compares all methods.
lines=$(for seed in $seeds; do "$suite"; done)
exec "$PYTHON" -P -m rud_tools.sweep --suite="$suite" --runs-dir="$runs_dir" --jobs="${JOBS:-0}" --grid="$GRID" \
  --stack="${STACK:-1}" "${options[@]}" "$@" <<<"$lines"
