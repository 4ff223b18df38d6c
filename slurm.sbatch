#!/bin/bash
# sbatch slurm.sbatch RUN_FOLDER [flags of train.py]
# One task for each GPU. Two minutes before the time limit the run checkpoints, and the job requeues itself.
# The project, the data and RUN_FOLDER must be on a file system that all nodes share.
#SBATCH --job-name=trueloop
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

out=${1:?usage: sbatch slurm.sbatch RUN_FOLDER [flags of train.py]}
shift

# The warning goes to this script alone, and reaches all processes through the STOP file.
warned=false
trap 'warned=true; mkdir -p "$out"; touch "$out/STOP"' USR1

# Some versions of srun do not take --cpus-per-task from the job.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}
srun --kill-on-bad-exit "${PYTHON:-.venv/bin/python}" train.py --out "$out" "$@" &
training=$!
wait "$training"
status=$?
if $warned; then # the signal ended the wait, not the training
    wait "$training"
    status=$?
    if [ "$status" = 0 ] && grep -q '"status": "stopped"' "$out/summary.json"; then
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit "$status"
