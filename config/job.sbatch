#!/bin/bash
# Usage: sbatch config/job.sbatch ./my-program ARGUMENTS...
#
# One task on each node: Rankwise starts the ranks itself, and finds its nodes from Slurm's variables.
#SBATCH --job-name=rankwise
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
# For GPUs, remove one # from the next line.
##SBATCH --gpus-per-node=8
set -euo pipefail

# A token for this job alone, which srun passes to every node. No shared home folder is needed.
RANKWISE_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RANKWISE_TOKEN

# Without this, some versions of Slurm confine each task to one core.
exec srun --cpu-bind=none "$@"
