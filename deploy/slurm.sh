#!/bin/bash
# One run on the nodes of a Slurm job. Submit it where `covey` and `ray` are on the PATH, with the words
# that follow `covey train`, and a --dir that every node can reach:
#
#   sbatch --nodes 4 --time 12:00:00 deploy/slurm.sh dqn ALE/Pong-v5 --actors 64 --dir runs/pong
#
# Two minutes before its time is up, the job writes a checkpoint and requeues itself. After any requeue, it
# goes on from the newest checkpoint. Set HEAD_ADDRESS if the other nodes cannot reach the first by its name.
#
#SBATCH --job-name=covey
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail

export HEAD_NODE=$SLURMD_NODENAME
export HEAD_ADDRESS=${HEAD_ADDRESS:-$(getent ahostsv4 "$(hostname)" | awk 'NR == 1 { print $1 }')}
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=off

start_ray() {
  local options=(--block --num-cpus "$SLURM_CPUS_ON_NODE")
  if [ "$SLURMD_NODENAME" != "$HEAD_NODE" ]; then
    exec ray start "${options[@]}" --address "$HEAD_ADDRESS:6379"
  fi
  # Without this file in its HOME, the head asks cloud metadata addresses where it is.
  # Covey's workers take your HOME back from COVEY_HOME.
  export COVEY_HOME=$HOME PYTHONUSERBASE=${PYTHONUSERBASE:-$HOME/.local} HOME=$(mktemp -d)
  trap 'rm -r "$HOME"' EXIT
  echo '{}' > "$HOME/ray_bootstrap_config.yaml"
  ray start "${options[@]}" --head --node-ip-address "$HEAD_ADDRESS" --port 6379 --include-dashboard false
}

# `auto` goes by the nodes that there are, so the run begins once all have joined.
await_nodes() {
  timeout 300 python - <<'PYTHON'
import os, time, ray

ray.init(f"{os.environ['HEAD_ADDRESS']}:6379", logging_level="ERROR")
while sum(node["Alive"] for node in ray.nodes()) < int(os.environ["SLURM_JOB_NUM_NODES"]):
    time.sleep(1)
PYTHON
}

srun --ntasks-per-node 1 --cpu-bind none bash -euc "$(declare -f start_ray); start_ray" &
await_nodes || { echo "Ray did not start on every node. Its own messages are above." >&2; exit 1; }

covey train "$@" --address "$HEAD_ADDRESS:6379" --resume &
driver=$!
trap 'kill -USR1 $driver; wait $driver || true; scontrol requeue "$SLURM_JOB_ID"' USR1
wait $driver
