#!/usr/bin/env bash
# sbatch [--nodes N] cluster/slurm/convert.sbatch SOURCE OUTPUT [options of dist-convert convert]
# Submit from a shell in which dist-convert is on PATH, installed where all nodes see it.
#SBATCH --job-name=dist-convert
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=01:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
set -euo pipefail

MAX_RESTARTS=3
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
port=$((20000 + SLURM_JOB_ID % 10000))
# The token goes through the environment, so it is in no command line and no log.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0

# Slurm ends these steps, and all that they start, with the job.
start_ray() {
  srun --overlap "$@" bash -c 'exec ray start --block --num-cpus "$SLURM_CPUS_ON_NODE" --object-store-memory 500000000 $RAY_ROLE' &
}
RAY_ROLE="--head --port $port --include-dashboard=false" start_ray --nodes 1 --ntasks 1 --nodelist "$head"
for _ in $(seq 60); do
  (exec 3<>"/dev/tcp/$head/$port") 2>/dev/null && break
  sleep 1
done
if [ "$SLURM_JOB_NUM_NODES" -gt 1 ]; then
  others=$((SLURM_JOB_NUM_NODES - 1))
  RAY_ROLE="--address $head:$port" start_ray --nodes "$others" --ntasks "$others" --exclude "$head"
fi

dist-convert convert "$@" --ray "$head:$port" &
driver=$!
trap 'kill -TERM "$driver"' USR1  # The time limit is near.
status=0
wait "$driver" || status=$?
if [ "$status" -gt 128 ]; then  # The trap ended the wait, perhaps before the driver.
  status=0
  wait "$driver" || status=$?
fi

# 2 is a refusal, which no retry can mend. Anything else resumes.
if [ "$status" -ne 0 ] && [ "$status" -ne 2 ] && [ "${SLURM_RESTART_COUNT:-0}" -lt "$MAX_RESTARTS" ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
