#!/usr/bin/env bash
# Run one batch command on a Ray cluster that lasts as long as the allocation. docs/deploying.md has the details.
#
#   sbatch --nodes 8 --exclusive --mem 0 --time 4:00:00 flobject.sbatch run /data/footage --store /data/store
#
#SBATCH --job-name=flobject
#SBATCH --ntasks-per-node=1
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
# shellcheck disable=SC2317  # traps and srun call some of the functions
set -euo pipefail

say() { echo "flobject.sbatch: $*" >&2; }

# Run this machine's Ray node until it is told to end. The arguments go to `ray start`.
ray_node() {
  local kept_megabytes=$1 # of the allocation's memory, for all that is not a worker
  shift
  # Ray would count the whole machine's processors, GPUs and memory, and not only this job's.
  local options=(--num-cpus="$SLURM_CPUS_ON_NODE" --num-gpus="${SLURM_GPUS_ON_NODE:-0}")
  local megabytes=${SLURM_MEM_PER_NODE:-$((${SLURM_MEM_PER_CPU:-0} * SLURM_CPUS_ON_NODE))}
  if ((megabytes > 0)); then # 0 means all of it
    if ((megabytes < kept_megabytes + 1024)); then
      say "error: $megabytes MB a node leaves no room for a worker; ask for more with --mem"
      return 2
    fi
    options+=(--memory=$(((megabytes - kept_megabytes) * 1024 * 1024)))
  fi
  # Port 0 is any free one, so that jobs can share a machine.
  options+=(--min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0)
  exec ray start --block --object-store-memory=$((512 * 1024 * 1024)) "${options[@]}" "$@"
}

# Join the head from another machine, and afterwards delete Ray's files there. Ray uses the head's folder name.
worker_node() {
  mkdir --mode=700 "$FLOBJECT_RAY_FOLDER" || return
  trap 'rm -rf "$FLOBJECT_RAY_FOLDER"' EXIT
  trap : TERM # Slurm sends it to Ray too, which must end first
  (ray_node 1536 --address="$1") >/dev/null
}

# Print the address at which the other nodes can reach this one.
head_ip() {
  if ((SLURM_JOB_NUM_NODES == 1)); then
    echo 127.0.0.1
  else
    { getent ahostsv4 "$(hostname)" || true; hostname --all-ip-addresses | tr ' ' '\n'; } |
      awk '$1 ~ /^[0-9.]+$/ && $1 !~ /^127\./ && !found { print $1; found = 1 }'
  fi
}

# Start the head in the background, and set `head_pid` and `address`.
start_head() {
  # A head asks three cloud metadata services where it runs, unless its home has this file. So it gets a home of its
  # own, with links to all that the real one has, since its workers need ~/.aws and ~/.cache.
  local home=$FLOBJECT_RAY_FOLDER/home
  mkdir -p "$home" "${XDG_CACHE_HOME:-$HOME/.cache}"
  echo '{}' >"$home/ray_bootstrap_config.yaml"
  find "$HOME/" -mindepth 1 -maxdepth 1 ! -name ray_bootstrap_config.yaml -exec ln -s -t "$home" {} +

  local ip=${FLOBJECT_HEAD_IP:-$(head_ip)}
  local log=$FLOBJECT_RAY_FOLDER/head.log
  local address_file=$FLOBJECT_RAY_FOLDER/ray_current_cluster
  HOME=$home ray_node 3072 --head --node-ip-address="$ip" --port=0 --include-dashboard=false \
    --temp-dir="$FLOBJECT_RAY_FOLDER" >"$log" 2>&1 &
  head_pid=$!
  until [[ -s $address_file ]]; do
    if ! kill -0 "$head_pid" 2>/dev/null; then
      cat "$log" >&2
      say "error: Ray's head did not start"
      exit 1
    fi
    sleep 0.5
  done
  address=$(<"$address_file")
}

# Start a node on each other machine, in the background. One that fails costs only itself.
start_workers() {
  local count=$((SLURM_JOB_NUM_NODES - 1))
  srun --nodes=$count --ntasks=$count --ntasks-per-node=1 --exclude="$SLURMD_NODENAME" --whole --cpu-bind=none \
    --no-kill --kill-on-bad-exit=0 --wait=0 --export=ALL \
    bash -c "$(declare -f say ray_node worker_node); worker_node \"\$1\"" worker "$address" &
}

# End the Ray that this job started, and delete its files.
clean_up() {
  trap '' TERM USR1
  # srun kills its tasks at once when it is itself told to end, so they are signalled through Slurm.
  if ((SLURM_JOB_NUM_NODES > 1)); then
    say "stopping Ray on the other nodes, which Slurm reports as a cancelled step"
    scancel --quiet --signal=TERM "$SLURM_JOB_ID" || true
  fi
  kill "${head_pid:-}" 2>/dev/null || true
  # A driver that has lost Ray may hang, and Slurm kills this script 30 s after it has asked it to end.
  local deadline=$((SECONDS + 10))
  while [[ -n $(jobs -pr) ]] && ((SECONDS < deadline)); do sleep 0.2; done
  jobs -pr | xargs --no-run-if-empty kill -KILL 2>/dev/null || true
  rm -rf "$FLOBJECT_RAY_FOLDER"
}

# Stop the command as Ctrl-C would, so that it releases the store before the time limit.
interrupt() {
  is_out_of_time=true
  kill -INT "${command_pid:-}" 2>/dev/null || true
}

if [[ -z ${SLURM_JOB_ID:-} || $# == 0 ]]; then
  say "error: the usage is \`sbatch [OPTION...] flobject.sbatch COMMAND [ARGUMENT...]\`"
  exit 2
fi
if ! command -v flobject >/dev/null || ! command -v ray >/dev/null; then
  say "error: flobject and ray are not on the PATH; activate their environment before you call sbatch"
  exit 2
fi

# The token travels in the environment, which other users cannot read.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token
# With its statistics off, a head still posts one report to say so. Here that goes to a closed port on loopback.
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
if ((SLURM_JOB_NUM_NODES == 1)); then
  export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 # on Linux too, this keeps Ray on loopback
fi
FLOBJECT_RAY_FOLDER=$(mktemp -d "${RAY_TMPDIR:-/tmp}/fl.XXXXXX") # short, as it holds sockets
export FLOBJECT_RAY_FOLDER
# A home folder is seldom local to a node, as the cache of an index in a bucket must be.
export FLOBJECT_INDEX_CACHE=${FLOBJECT_INDEX_CACHE:-$FLOBJECT_RAY_FOLDER/index}

is_out_of_time=false
trap clean_up EXIT
trap 'exit 143' TERM
trap interrupt USR1

start_head
if ((SLURM_JOB_NUM_NODES > 1)); then
  start_workers
fi
attempt=$((${SLURM_RESTART_COUNT:-0} + 1))
say "attempt $attempt, with Ray at $address"

status=130
if ! $is_out_of_time; then
  (
    trap - INT # a shell's background commands start with it ignored
    exec flobject "$@" --address="$address"
  ) &
  command_pid=$!
  # A signal ends the first wait early. The last one gives the status, which the shell keeps.
  while kill -0 "$command_pid" 2>/dev/null; do wait "$command_pid" || true; done
  wait "$command_pid" && status=0 || status=$?
fi

if $is_out_of_time && ((status != 0)); then
  if ((attempt < ${FLOBJECT_ATTEMPTS:-10})); then
    say "the time limit is near, so the job is queued again, and will resume"
    trap - EXIT
    clean_up
    scontrol requeue "$SLURM_JOB_ID"
  else
    say "error: the work is not done after $attempt attempts; submit the same command to resume it"
  fi
fi
exit "$status"
