#!/bin/sh
# Runs one host until it powers off. Usage: boot.sh IMAGE FOLDER NAME NETNS CGROUP, in a private mount namespace.
set -eu
image=$1 folder=$2 name=$3 netns=$4 cgroup=$5

if [ -z "${LAB_IN_CGROUP:-}" ]; then
    echo $$ > "$cgroup/cgroup.procs"
    # nspawn takes the cgroup of PID 1 for the root of the tree, so that process has to be ours.
    LAB_IN_CGROUP=1 exec unshare --cgroup --pid --fork --mount-proc sh "$0" "$@"
fi

# Volatile, or each sync on a host would flush this machine's whole disk, and stall every other test's replicas.
mount -t overlay overlay -o "volatile,lowerdir=$image,upperdir=$folder/upper,workdir=$folder/work" "$folder/root"
mount -t tmpfs tmpfs /sys/fs/cgroup  # a file system can't be mounted straight on top of itself
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mkdir -p /run/systemd /sys/fs/cgroup/host
mount -t tmpfs tmpfs /run/systemd

while :; do
    status=0
    SYSTEMD_NSPAWN_UNIFIED_HIERARCHY=1 sh -c 'echo $$ > /sys/fs/cgroup/host/cgroup.procs; exec "$@"' - \
        systemd-nspawn --boot --quiet --directory="$folder/root" --machine="$name" --register=no --keep-unit \
        --network-namespace-path="/run/netns/$netns" --capability=CAP_NET_ADMIN \
        --resolv-conf=off --timezone=off --link-journal=no --console=passive || status=$?
    [ "$status" = 133 ] || exit "$status"  # 133 asks for a reboot
done
