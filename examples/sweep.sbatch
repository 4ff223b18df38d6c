#!/bin/bash
# A sweep as a SLURM array. Each job takes one rate and one seed. From your activated environment:
#
#     sbatch examples/sweep.sbatch examples/linear_probe.py
#
# --max-minutes stops a run with a checkpoint before the job's time is up. Submit the array again to continue such runs.
#SBATCH --array=0-5
#SBATCH --gpus=1
#SBATCH --time=04:00:00
set -eu

rates=(0.001 0.003 0.01)
lr=${rates[SLURM_ARRAY_TASK_ID / 2]}
seed=$((SLURM_ARRAY_TASK_ID % 2))

python train.py --task "$1" --lr "$lr" --seed "$seed" --max-minutes 230 --out "runs/array/lr$lr-seed$seed"
