#!/usr/bin/env bash
# Runs a command as on a machine without Qt, OpenGL, Chromium, Redis, SLURM or TeX. Needs Debian, and root or sudo.
#
#   tests/hidden.sh make test
#
# Only the command and its children see the change, which is an overlay on /usr in a mount namespace of their own.
# They keep your user and your variables.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)

PACKAGES='^(libqt[56]|libegl|libgl1|libglx|libgles|libglvnd|libopengl|libosmesa|chromium|redis|slurm|openssh|texlive|poppler-utils)'

programs_and_libraries() {
  dpkg-query --show --showformat '${binary:Package}\n' | grep -E "$PACKAGES" |
    xargs --no-run-if-empty dpkg-query --listfiles | grep -E '^/usr/s?bin/.|^/usr/lib/.*\.so(\.[0-9.]+)?$' || true
}

# To an overlay, the character device 0:0 means that the file of that name in the layer below is deleted.
hide() {
  local layer=$1 file
  mount -t tmpfs -o mode=755 tmpfs "$layer"
  umask 022
  programs_and_libraries | sort --unique | while read -r file; do
    mkdir -p "$layer${file%/*}"
    mknod "$layer$file" c 0 0
  done
  mkdir -p "$layer/usr"
  mount -t overlay -o "lowerdir=$layer/usr:/usr" overlay /usr
}

case "${1:-}" in
  "")
    sed -n '2,7s/^# \?//p' "$0" >&2
    exit 2
    ;;
  --as-root)
    scratch=$2 user=$3 group=$4
    shift 4
    (hide "$scratch/layer")
    exec setpriv --reuid "$user" --regid "$group" --init-groups env -i "$BASH" "$0" --as-user "$scratch" "$@"
    ;;
  --as-user)
    source "$2/variables"
    shift 2
    (cd "$checkout" && .venv/bin/python -m tests.needs)
    exec "$@"
    ;;
  *)
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    mkdir "$scratch/layer"
    export -p >"$scratch/variables" # since sudo drops them
    as_root=$([ "$(id -u)" = 0 ] || echo sudo)
    $as_root unshare --mount --propagation private "$BASH" "$0" --as-root "$scratch" "$(id -u)" "$(id -g)" "$@"
    ;;
esac
