#!/bin/bash
# Trains on two nodes, with a harvest manager and a side task on each. It has not been run under Slurm.
# From the login node:  millrace harvest list --via 'srun --overlap --jobid JOB --ntasks-per-node 1'
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4

FIRST_NODE=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export FIRST_NODE

# The manager shares the trainer's job step, so that they have the same GPUs and control group.
srun bash -c '
  millrace harvest start &
  manager=$!
  millrace harvest submit -- python train_classifier.py resnet18
  torchrun --nnodes "$SLURM_NNODES" --nproc-per-node 4 --rdzv-backend c10d --rdzv-endpoint "$FIRST_NODE:29500" \
    train_pipelining.py --layers 16
  status=$?
  # Tasks save and go back to the queue, for the next job on this node.
  kill "$manager"
  wait "$manager"
  exit "$status"
'
