#!/bin/bash
# Runs a training program under Slurm, and puts the job back in the queue whenever the program has
# saved and stopped for pre-emption or for the time limit.
#
#   sbatch -N 2 --ntasks-per-node 4 -t 4:00:00 train.sbatch ./gpt --checkpoint runs/a --resume
#
# The program must stop on a signal, save, exit with 75, and resume when it finds a checkpoint: see
# docs/checkpoints.md. The ranks get SIGUSR1 180 s before the time limit. Slurm may send it up to a
# minute earlier, and the rest must cover two steps and a save.
#
#SBATCH --requeue
#SBATCH --signal=USR1@180
#SBATCH --open-mode=append

set -u
readonly preempted=75

if [ $# -eq 0 ]; then
    echo "usage: sbatch [OPTIONS] train.sbatch PROGRAM [ARGUMENTS]" >&2
    exit 2
fi

# Ranks on several hosts need a secret in common, and srun hands them this environment.
if [ -z "${BURNRING_TOKEN:-}${BURNRING_TOKEN_FILE:-}" ]; then
    BURNRING_TOKEN=$(head -c 32 /dev/urandom | base64)
    export BURNRING_TOKEN
fi

# The job would end with this shell, before the ranks have saved.
trap : TERM USR1

# The first rank to exit with 75 must not have the others killed. They notice a real failure anyway.
srun --kill-on-bad-exit=0 "$@"
status=$?
if [ $status -ne $preempted ]; then
    exit $status
fi

# scancel stops the ranks with the same signal as pre-emption, but such a job no longer runs. Nor
# does one that Slurm is requeueing itself.
job=$(scontrol show job "$SLURM_JOB_ID") || exit
if [[ $job != *JobState=RUNNING* ]]; then
    exit $preempted
fi
echo "train.sbatch: the ranks have saved, so job $SLURM_JOB_ID goes back in the queue"
scontrol requeue "$SLURM_JOB_ID"
