#!/bin/bash
# host.sh SCRATCH NAME NUMBER SWITCH_PID: one host of a cluster, run in new network, mount, IPC and
# UTS namespaces. It lasts until its input closes, then kills whatever runs on that host.
set -e
scratch=$1 name=$2 number=$3 switch=$4

# Outside a namespace of its own, the sweep below would reach the real machine.
if [[ ! -e /proc/$PPID/ns/net || /proc/$$/ns/net -ef /proc/$PPID/ns/net ]]; then
    echo "host.sh must be started by unshare --net" >&2
    exit 1
fi

sweep() {
    local process found=yes
    # Again while any is found, since a process may fork meanwhile.
    for _ in {1..100}; do
        found=
        for process in /proc/[0-9]*; do
            if [[ $process != /proc/$$ && $process/ns/net -ef /proc/$$/ns/net ]]; then
                kill -KILL "${process#/proc/}" 2>/dev/null && found=yes
            fi
        done
        [[ $found ]] || return 0
        sleep 0.02
    done
}
trap sweep EXIT

mount -t tmpfs -o mode=755 tmp /run
mount -t tmpfs tmp /dev/shm
mount -t sysfs sys /sys
mount --mkdir --bind "$scratch" /run/lab
if [ -d /run/lab/slurm ]; then mount --bind /run/lab/slurm /etc/slurm; fi

printf -v mac '52:54:00:00:00:%02x' "$number"
ip -batch - <<END
link set lo up
link add eth0 address $mac type veth peer name $name netns $switch
address add 192.0.2.$number/24 dev eth0
link set eth0 up
$(</run/lab/neighbours)
END
nsenter --target "$switch" --net ip link set "$name" master switch up

# shellcheck source=tools/lab/scripts/identity.sh
. /run/lab/identity.sh "$name"
: >"/run/lab/$name.ready"
read -r _ || true
