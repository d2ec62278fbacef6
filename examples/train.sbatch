#!/bin/bash
# train.sbatch
# Usage: sbatch train.sbatch DATA RUN [OPTIONS...]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# One launcher on each node. srun's three options keep the job going when a node fails.
srun --kill-on-bad-exit=0 --wait=0 --no-kill \
    looseknit train image "$1" --out "$2" --workers 2 --max-restarts 3 \
    --coordinator "$first:$((20000 + SLURM_JOB_ID % 10000))" --hosts "$SLURM_JOB_NUM_NODES" "${@:3}"
