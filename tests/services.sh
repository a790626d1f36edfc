#!/usr/bin/env bash
# Real services for the cluster tests, on loopback and a private bridge, with every file in one folder. Needs root.
#
#   tests/services.sh install          Debian's packages
#   tests/services.sh start FOLDER     then: export CRAFTLINE_TEST_SERVICES=FOLDER
#   tests/services.sh lose FOLDER      cut node2 off and kill it, as a power cut would; `revive` starts it again
#   tests/services.sh stop FOLDER
#
# There are three SLURM clusters. `accounted` is like a real site: it is reached by SSH, has slurmdbd and submit limits,
# and its two hyperthreaded nodes are in network namespaces with no way out. `plain` is one node, with none of that.
# `bound` is like `plain`, but binds each job to its own cores, which would slow the other tests.
set -euo pipefail
PATH=$PATH:/usr/sbin

install() {
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
    redis-server slurmctld slurmd slurm-client slurmdbd mariadb-server munge openssh-server openssh-client iproute2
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
  setsid unshare --uts --mount sh -c 'mount --bind "$0" /etc/hosts && hostname "$1" && shift && exec "$@"' \
    "$folder/hosts" "${host:-localhost}" "$@" >>"$folder/$name.log" 2>&1 </dev/null &
  echo "$! $(started_at $!)" >>"$folder/pids"
}

# With its id, this names one process for good. It is empty once the process has ended.
started_at() {
  sed -E 's/.*\) //' "/proc/$1/stat" 2>/dev/null | awk '$1 != "Z" {print $20}' || true
}

# The bridge is the login node, `head`. Its addresses are from the range that is set aside for testing networks.
start_network() {
  local number=$((RANDOM % 256))
  until ip link add "craftline$number" type bridge; do number=$(((number + 1) % 256)) && ((++tries < 256)); done
  bridge=craftline$number net=198.18.$number
  echo "$bridge" >"$folder/bridge"
  printf '%s\n' "127.0.0.1 localhost" "$net.254 head" "$net.1 node1" "$net.2 node2" >"$folder/hosts"
  ip address add "$net.254/24" dev "$bridge"
  ip link set "$bridge" up
  for node in 1 2; do
    ip netns add "$bridge-$node"
    ip link add "$bridge-$node" master "$bridge" up type veth peer name eth0 netns "$bridge-$node"
    ip -netns "$bridge-$node" -batch - <<<"address add $net.$node/24 dev eth0
link set eth0 up
link set lo up"
  done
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
DbdHost=head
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
  host=head launch slurmdbd slurmdbd -D
  wait_for sacctmgr show cluster
}

configure_slurm() {
  local place=$folder/$1
  mkdir -p "$place/state" "$place/spool"
  # A node claims more than the machine has, so that jobs overlap and can ask for a typed GPU.
  echo "Name=gpu Type=a100 File=/dev/null" >"$place/gres.conf"
  cat >"$place/slurm.conf" <<END
ClusterName=$1
SlurmctldPort=$(free_port)
SlurmdPort=$(free_port)
SlurmUser=root
AuthInfo=socket=$folder/munge.sock,cred_expire=5 # which is also how long a requeued job waits
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation=$place/state
SlurmdSpoolDir=$place/spool/%n
SlurmctldPidFile=$place/slurmctld.pid
SlurmdPidFile=$place/slurmd-%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/${binding:-none}
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=batch_sched_delay=0,sched_interval=1
KillWait=5
PreemptType=preempt/partition_prio
GresTypes=gpu
$2
PartitionName=main Nodes=ALL Default=YES PriorityTier=1 GraceTime=30
PartitionName=whole Nodes=ALL PriorityTier=1 OverSubscribe=EXCLUSIVE
PartitionName=urgent Nodes=ALL PriorityTier=2
END
}

start_node() {
  export SLURM_CONF=$folder/accounted/slurm.conf
  host=node$1 launch "accounted/node$1" nsenter --net="/run/netns/$(cat "$folder/bridge")-$1" slurmd -D
  wait_for sh -c "sinfo --noheader --nodes=node$1 --format=%T | grep -xE 'idle|mixed|allocated'"
}

start_site() {
  configure_slurm accounted "SlurmctldHost=head($net.254)
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=$net.254
AccountingStoragePort=$accounting_port
AccountingStoragePass=$folder/munge.sock
AccountingStorageEnforce=limits,qos
JobAcctGatherType=jobacct_gather/linux
PreemptMode=REQUEUE
SlurmdTimeout=30
ReturnToService=2
NodeName=DEFAULT Sockets=1 CoresPerSocket=2 ThreadsPerCore=2 RealMemory=16000 Gres=gpu:a100:1
NodeName=node1 NodeAddr=$net.1
NodeName=node2 NodeAddr=$net.2"
  start_accounting
  {
    sacctmgr --immediate add cluster accounted
    sacctmgr --immediate modify qos normal set MaxSubmitJobsPerUser=24
    sacctmgr --immediate add qos few MaxSubmitJobsPerUser=2
    sacctmgr --immediate add qos barred MaxSubmitJobsPerUser=0
    [ "${SUDO_USER:-root}" = root ] || sacctmgr --immediate add user "$SUDO_USER" account=root
    sacctmgr --immediate modify user where account=root set qos=normal,few,barred defaultqos=normal
  } >"$folder/sacctmgr.log"
  host=head launch accounted/slurmctld slurmctld -D
  start_node 1
  start_node 2
}

start_one_node() {
  configure_slurm "$1" "SlurmctldHost=localhost(127.0.0.1)
PreemptMode=CANCEL
NodeName=localhost NodeAddr=127.0.0.1 $2 RealMemory=16000 Gres=gpu:a100:1"
  export SLURM_CONF=$folder/$1/slurm.conf
  launch "$1/slurmctld" slurmctld -D
  launch "$1/slurmd" slurmd -D -N localhost
}

start_small_clusters() {
  start_one_node plain CPUs=4
  binding=affinity start_one_node bound "$(slurmd -C | grep -o 'CPUs=.* ThreadsPerCore=[0-9]*')"
  for cluster in plain bound; do
    SLURM_CONF=$folder/$cluster/slurm.conf wait_for sh -c 'sinfo --noheader --format=%T | grep -x idle'
  done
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
  printf '%s\n' "bind 127.0.0.1 $net.254" "port $redis_port" "requirepass $password" 'save ""' >"$folder/redis.conf"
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
  start_network
  start_munge
  start_site
  start_small_clusters
  start_ssh
  start_redis
  cat >"$folder/services.json" <<END
{"head": "$net.254", "ssh_port": $ssh_port, "redis_port": $redis_port, "redis_password": "$password"}
END
  trap - EXIT
}

has_ended() {
  [ "$(started_at "$1")" != "$2" ]
}

# Only what this script started, and its jobs, can be in a node's namespace. Some may fork before they are killed.
kill_until_empty() {
  local pids
  pids=$(ip netns pids "$1")
  [ -z "$pids" ] && return
  kill -KILL $pids
  return 1
}

# The link goes first, so that the controller hears nothing from a node that is half dead.
lose() {
  local node
  node=$(cat "$folder/bridge")-2
  ip link set "$node" down
  wait_for kill_until_empty "$node"
}

revive() {
  ip link set "$(cat "$folder/bridge")-2" up
  start_node 2
}

stop() {
  [ -f "$folder/bridge" ] || return 0
  touch "$folder/pids"
  for cluster in accounted plain bound; do
    SLURM_CONF=$folder/$cluster/slurm.conf timeout 5 scancel --full --signal=KILL --partition=main 2>/dev/null || true
  done
  tac "$folder/pids" | while read -r pid started; do
    has_ended "$pid" "$started" || kill "$pid" || true
    wait_for has_ended "$pid" "$started"
  done
  bridge=$(cat "$folder/bridge")
  for node in 1 2; do
    wait_for kill_until_empty "$bridge-$node"
    ip link delete "$bridge-$node" || true
    ip netns delete "$bridge-$node" || true
  done
  ip link delete "$bridge"
  rm -f "$folder/pids" "$folder/services.json" "$folder/bridge"
}

case "${1:-} $#" in
  "install 1") install ;;
  "start 2" | "lose 2" | "revive 2" | "stop 2")
    mkdir -p "$2"
    folder=$(realpath "$2")
    "$1"
    ;;
  *)
    sed -n '2,11s/^# \?//p' "$0" >&2
    exit 2
    ;;
esac
