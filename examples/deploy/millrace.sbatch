#!/usr/bin/env bash
# Serves a model on every node of a Slurm allocation:
#   MILLRACE_API_KEY=... sbatch --nodes 3 millrace.sbatch MODEL [FLAGS FOR SERVE]
#SBATCH --job-name=millrace
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
set -euo pipefail

: "${1:?name a model}" "${MILLRACE_API_KEY:?set the key that clients will send}"
address=${ADDRESS:-$(hostname)}
cluster_port=${CLUSTER_PORT:-7070}
# Slurm passes the environment on to the workers, so the token is never an argument or a file.
MILLRACE_TOKEN=$(head -c 24 /dev/urandom | base64)
export MILLRACE_TOKEN

srun millrace-worker --join "$address:$cluster_port" &
workers=$!
trap 'kill "$workers" 2>/dev/null' EXIT
millrace serve "$@" --workers 0 --wait-for "$SLURM_JOB_NUM_NODES" \
  --host "$address" --cluster-host "$address" --cluster-port "$cluster_port"
