#!/bin/bash
# Brings up a guest's network and sshd, then runs the jobs that the host names on a serial port.
# The kernel's command line sets lab_name, lab_number and lab_driver.
set -e
export PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/run/home USER=root LOGNAME=root
ulimit -l unlimited

if [ -e /sys/class/net/eth0 ]; then
    links=""
else
    links=$'link add eth0 type dummy\nlink add eth1 type dummy'
fi
ip -batch - <<END
$links
link set lo up
link set eth0 mtu 4200 up
address add 192.0.2.${lab_number:?}/24 dev eth0
link set eth1 up
address add 198.51.100.$lab_number/24 dev eth1
END
rdma link add "${lab_driver:?}0" type "$lab_driver" netdev eth0
# shellcheck source=tools/lab/scripts/identity.sh
. /run/lab/identity.sh "${lab_name:?}"
set +e

run() {
    # Job control gives the command its own process group, and leaves SIGINT deliverable.
    set -m
    bash -c "$(<"/run/lab/$1.command")" </dev/null >>"/run/lab/$1.stdout" 2>>"/run/lab/$1.stderr" &
    echo $! >"/run/$1.pid"
    set +m
    wait $!
    echo $? >"/run/lab/$1.status"
}

signal() {
    until [ -s "/run/$1.pid" ]; do sleep 0.02; done
    kill -s "$2" -- "-$(<"/run/$1.pid")"
}

cd /run/out || exit
until compgen -G '/dev/vport*p1' >/dev/null; do sleep 0.02; done
exec </dev/vport*p1
: >"/run/lab/$lab_name.ready"
set -m
while read -r verb job argument; do
    case $verb in
    run) run "$job" & ;;
    signal) signal "$job" "$argument" ;;
    esac
done 2>/dev/null
