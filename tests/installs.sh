#!/usr/bin/env bash
# Installs the committed checkout as users do, outside it, and runs `smoke` and the UI from each install.
#   tests/installs.sh PYTHON
# It needs root: the wheel's install is mounted read-only, and one run has no network.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'umount -q "$scratch/venv" || true; rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH
craftline=$scratch/venv/bin/craftline

try_it() {
    local home=$1 ui
    shift
    "$@" "$craftline" run smoke --home "$home" | tail -n 1
    read -r port mlflow_port < <(venv/bin/python -c '
import socket
held = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
print(*(one.getsockname()[1] for one in held))')
    "$craftline" ui smoke --home "$home" --port "$port" --mlflow-port "$mlflow_port" > "$home.ui" &
    ui=$!
    until grep -q Ctrl-C "$home.ui"; do kill -0 $ui; sleep 1; done
    local assets='{"query": "{assetNodes {id}}"}' status=0 login
    login="Authorization: Bearer $(sed -n '1s/.*token=//p' "$home.ui")"
    curl -fsS -H "$login" "http://127.0.0.1:$port/graphql" -H 'Content-Type: application/json' -d "$assets" | grep -q awr_policy || status=1
    curl -fsS -H "$login" "http://127.0.0.1:$mlflow_port/api/2.0/mlflow/experiments/search?max_results=9" | grep -q smoke || status=1
    kill $ui
    wait $ui || true
    return $status
}

"$1" -m venv venv
venv/bin/python --version
venv/bin/pip install --quiet "git+file://$checkout"
try_it from-git env
echo "From a git URL: passed."

git clone --quiet "$checkout" source
venv/bin/pip wheel --quiet --no-deps --wheel-dir wheels ./source
rm -rf source
venv/bin/pip uninstall --quiet --yes craftline
venv/bin/pip install --quiet wheels/*.whl
mount --bind -o ro venv venv
try_it from-wheel unshare --net
echo "From a wheel, read-only, with no network: passed."
