#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@120

# The tasks of a node divide its GPUs. The output directory must be on storage that all nodes share.
srun --kill-on-bad-exit=0 jaxrl run experiment.toml --out runs/sweep
status=$?

# Before the time limit, --signal sends SIGTERM to the tasks, which save and exit with status 143.
# --requeue covers only preemption and node failure, so the job requeues itself, and then resumes.
if [ "$status" -eq 143 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
