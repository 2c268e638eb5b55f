#!/bin/bash
# Sourced by a guest or a namespace that has a private /run: takes the host name $1 and starts sshd.
echo "$1" >/proc/sys/kernel/hostname
mkdir /run/sshd /run/home
mount --bind /run/lab/hosts /etc/hosts
mount --bind /run/lab/ssh_config /etc/ssh/ssh_config
# ssh finds a user's own settings through /etc/passwd, whatever HOME says.
if [ -d ~root/.ssh ]; then mount -t tmpfs -o mode=700 tmp ~root/.ssh; fi
/usr/sbin/sshd -f /run/lab/sshd_config -E "/run/lab/$1.sshd"
# sshd writes this once it listens.
until [ -s /run/sshd.pid ]; do sleep 0.02; done
