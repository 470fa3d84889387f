#!/bin/bash
# Usage: sbatch config/job.sbatch ./my-program ARGUMENTS...
#
# One task on each node: Rankwise starts the ranks itself, and finds its nodes from Slurm's variables.
#SBATCH --job-name=rankwise
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
# A job that is preempted is started again, and adds to its output.
#SBATCH --requeue
#SBATCH --open-mode=append
# For GPUs, remove one # from the next line.
##SBATCH --gpus-per-node=8
# For a save that takes longer than Slurm's KillWait, remove one # here too, and raise the grace below.
##SBATCH --signal=TERM@300
set -euo pipefail

# How long ranks get to save after SIGTERM, whatever the config says. By default, Slurm kills them after 30 s.
export RANKWISE_SHUTDOWN_GRACE=${RANKWISE_SHUTDOWN_GRACE:-25s}

# A token for this job alone, which srun passes to every node. No shared home folder is needed.
RANKWISE_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RANKWISE_TOKEN

# Without this, some versions of Slurm confine each task to one core.
exec srun --cpu-bind=none "$@"
