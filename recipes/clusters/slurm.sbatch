#!/usr/bin/env bash
#SBATCH --job-name=rnnhub
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=USR1@120
#SBATCH --open-mode=append
#
# On the login node, with the cache and --out on shared storage:
#
#   export RNNHUB_CACHE=/shared/cache
#   rnnhub prepare ner-en
#   sbatch slurm.sbatch ner-en --out /shared/runs/ner data.batch_size=512
#
# On preemption, SLURM sends SIGTERM and requeues the job. Two minutes before the time limit it sends SIGUSR1, and
# this script requeues it. In both cases the run saves a checkpoint first, and resumes from it.
set -euo pipefail

trap : TERM # the tasks also receive SIGTERM, and this script must not exit until they have saved
status=0
# Some SLURM versions do not pass --cpus-per-task from sbatch to srun, which then binds each task to one CPU.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" rnnhub train "$@" trainer.accelerator="${ACCELERATOR:-cuda}" \
    trainer.devices="$SLURM_NTASKS_PER_NODE" trainer.num_nodes="$SLURM_JOB_NUM_NODES" || status=$?

if ((status == 128 + $(kill -l USR1))); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
