#!/usr/bin/env bash
# Real services for the cluster tests, on loopback, with every file in one folder. Needs root.
#
#   tests/services.sh install          Debian's packages
#   tests/services.sh start FOLDER     then: export CRAFTLINE_TEST_SERVICES=FOLDER
#   tests/services.sh stop FOLDER
#
# There are two one-node SLURM clusters: `accounted` has slurmdbd and is reached by SSH, and `plain` has neither.
set -euo pipefail
PATH=$PATH:/usr/sbin

install() {
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
    redis-server slurmctld slurmd slurm-client slurmdbd mariadb-server munge openssh-server openssh-client
}

free_port() {
  python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'
}

wait_for() {
  for _ in $(seq 120); do
    "$@" >/dev/null 2>&1 && return
    sleep 0.5
  done
  echo "Gave up waiting for: $*. The logs are in $folder." >&2
  exit 1
}

# SLURM can only bind to every address or to its host name's, so the daemons get a host name of their own.
launch() {
  local name=$1
  shift
  setsid unshare --uts sh -c 'hostname localhost && exec "$@"' - "$@" >"$folder/$name.log" 2>&1 </dev/null &
  echo "$! $(started_at $!)" >>"$folder/pids"
}

# With its id, this names one process for good. It is empty once the process has ended.
started_at() {
  sed -E 's/.*\) //' "/proc/$1/stat" 2>/dev/null | awk '$1 != "Z" {print $20}' || true
}

start_munge() {
  mungekey --create --keyfile="$folder/munge.key"
  launch munge munged --foreground --force --key-file="$folder/munge.key" --socket="$folder/munge.sock" \
    --pid-file="$folder/munge.pid" --seed-file="$folder/munge.seed"
  wait_for munge --no-input --socket="$folder/munge.sock"
}

start_accounting() {
  local database_port
  database_port=$(free_port)
  local database=(--no-defaults --user=root --datadir="$folder/mariadb" --innodb-log-file-size=8M)
  mariadb-install-db "${database[@]}" --skip-test-db >"$folder/mariadb-install.log" 2>&1
  launch mariadb mariadbd "${database[@]}" --socket="$folder/mariadb.sock" --pid-file="$folder/mariadb.pid" \
    --bind-address=127.0.0.1 --port="$database_port" --skip-name-resolve
  wait_for mariadb --no-defaults --socket="$folder/mariadb.sock" --execute="
    CREATE OR REPLACE USER slurm@'127.0.0.1' IDENTIFIED BY '$password'; GRANT ALL ON *.* TO slurm@'127.0.0.1'"
  cat >"$folder/accounted/slurmdbd.conf" <<END
AuthInfo=socket=$folder/munge.sock
CommunicationParameters=NoInAddrAny
DbdHost=localhost
DbdPort=$accounting_port
PidFile=$folder/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StoragePort=$database_port
StorageUser=slurm
StoragePass=$password
END
  chmod 600 "$folder/accounted/slurmdbd.conf"
  export SLURM_CONF=$folder/accounted/slurm.conf
  launch slurmdbd slurmdbd -D
  wait_for sacctmgr show cluster
}

configure_slurm() {
  local place=$folder/$1
  mkdir -p "$place/state" "$place/spool"
  # The node claims more than the machine has, so that jobs overlap and can ask for a typed GPU.
  echo "Name=gpu Type=a100 File=/dev/null" >"$place/gres.conf"
  cat >"$place/slurm.conf" <<END
ClusterName=$1
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=$(free_port)
SlurmdPort=$(free_port)
SlurmUser=root
AuthInfo=socket=$folder/munge.sock
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation=$place/state
SlurmdSpoolDir=$place/spool
SlurmctldPidFile=$place/slurmctld.pid
SlurmdPidFile=$place/slurmd.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=batch_sched_delay=0,sched_interval=1
KillWait=5
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4 RealMemory=16000 Gres=gpu:a100:1
PartitionName=main Nodes=localhost Default=YES PriorityTier=1 GraceTime=30
PartitionName=urgent Nodes=localhost PriorityTier=2
$2
END
}

start_slurm() {
  export SLURM_CONF=$folder/$1/slurm.conf
  launch "$1/slurmctld" slurmctld -D
  launch "$1/slurmd" slurmd -D -N localhost
  wait_for sh -c 'sinfo --noheader --format=%T | grep -x idle'
}

start_ssh() {
  ssh_port=$(free_port)
  for key in host_key client_key; do ssh-keygen -q -t ed25519 -N '' -f "$folder/$key"; done
  chown "${SUDO_USER:-root}" "$folder/client_key"
  echo "[127.0.0.1]:$ssh_port $(cat "$folder/host_key.pub")" >"$folder/known_hosts"
  cat >"$folder/sshd_config" <<END
ListenAddress 127.0.0.1:$ssh_port
HostKey $folder/host_key
AuthorizedKeysFile $folder/client_key.pub
PidFile $folder/sshd.pid
PasswordAuthentication no
KbdInteractiveAuthentication no
StrictModes no
SetEnv SLURM_CONF=$folder/accounted/slurm.conf
END
  mkdir -p /run/sshd # sshd has this path compiled in
  launch sshd /usr/sbin/sshd -D -e -f "$folder/sshd_config"
  wait_for ssh-keyscan -p "$ssh_port" 127.0.0.1
}

start_redis() {
  redis_port=$(free_port)
  printf '%s\n' "bind 127.0.0.1" "port $redis_port" "requirepass $password" 'save ""' >"$folder/redis.conf"
  launch redis redis-server "$folder/redis.conf"
  wait_for redis-cli -p "$redis_port" ping
}

start() {
  if [ -n "$(ls -A "$folder")" ]; then
    echo "$folder is not empty. Give a new folder." >&2
    exit 2
  fi
  trap stop EXIT
  password=$(python3 -c 'import secrets; print(secrets.token_hex())')
  accounting_port=$(free_port)
  configure_slurm plain ""
  configure_slurm accounted "AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePort=$accounting_port
AccountingStoragePass=$folder/munge.sock
JobAcctGatherType=jobacct_gather/linux"
  start_munge
  start_accounting
  start_slurm accounted
  start_slurm plain
  start_ssh
  start_redis
  cat >"$folder/services.json" <<END
{"ssh_port": $ssh_port, "redis_port": $redis_port, "redis_password": "$password"}
END
  trap - EXIT
}

has_ended() {
  [ "$(started_at "$1")" != "$2" ]
}

stop() {
  [ -f "$folder/pids" ] || return 0
  for cluster in accounted plain; do
    SLURM_CONF=$folder/$cluster/slurm.conf timeout 5 scancel --full --signal=KILL --partition=main 2>/dev/null || true
  done
  tac "$folder/pids" | while read -r pid started; do
    has_ended "$pid" "$started" || kill "$pid" || true
    wait_for has_ended "$pid" "$started"
  done
  rm -f "$folder/pids" "$folder/services.json"
}

case "${1:-} $#" in
  "install 1") install ;;
  "start 2" | "stop 2")
    mkdir -p "$2"
    folder=$(realpath "$2")
    "$1"
    ;;
  *)
    sed -n '2,8s/^# \?//p' "$0" >&2
    exit 2
    ;;
esac
