# Shared by the engine-* scripts, which need root. PYTHON names an interpreter that has aliquot[test].
set -euo pipefail

cd "$(dirname "$0")/.."
PYTHON=${PYTHON:-python3}
TOOLS=${TOOLS:-${TMPDIR:-/tmp}/aliquot-engines}  # Engines that do not come from apt are kept here.
export ENGINE_HEAD_HOST=192.0.2.1

# Call the script's `install`, then start the script again with its own network, mounts and processes.
# Nothing in there has a route out, and nothing outlives it.
install_and_isolate() {
    if [[ -z ${ENGINE_DIR:-} ]]; then
        ((EUID == 0)) || { echo "$0 needs root, to make network namespaces and devices." >&2; exit 2; }
        install
        ENGINE_DIR=$(mktemp -d)
        export ENGINE_DIR
        trap 'rm -rf "$ENGINE_DIR"' EXIT
        .ci/loopback unshare --pid --fork --kill-child --mount-proc --uts ".ci/${0##*/}" "$@"
        exit
    fi
    trap '(($? == 0)) || tail -n 8 "$ENGINE_DIR"/*.log' EXIT
    mount -t tmpfs tmpfs /run
    printf '127.0.0.1 localhost\n%s head\n' "$ENGINE_HEAD_HOST" >"$ENGINE_DIR/hosts"
    mount --bind "$ENGINE_DIR/hosts" /etc/hosts
    hostname head
    ip link add lan type bridge
    ip address add "$ENGINE_HEAD_HOST/24" dev lan
    ip link set lan up
}

# add_host NAME NUMBER: another machine on the network, at 192.0.2.NUMBER.
add_host() {
    ip netns add "$1"
    ip link add "$1" master lan up type veth peer name eth0 netns "$1"
    ip -n "$1" address add "192.0.2.$2/24" dev eth0
    ip -n "$1" link set eth0 up
    ip -n "$1" link set lo up
    echo "192.0.2.$2 $1" >>"$ENGINE_DIR/hosts"
}

# on_host NAME COMMAND...
on_host() {
    nsenter "--net=/run/netns/$1" unshare --uts sh -ec 'hostname "$0"; exec "$@"' "$@"
}

# serve NAME COMMAND...: run it in the background, with a log.
serve() {
    "${@:2}" >"$ENGINE_DIR/$1.log" 2>&1 &
}

wait_until() {
    local deadline=$((SECONDS + 120))
    until "$@" >"$ENGINE_DIR/wait.log" 2>&1; do
        ((SECONDS < deadline)) || { echo "Gave up waiting for: $*" >&2; return 1; }
        sleep 0.1
    done
}
