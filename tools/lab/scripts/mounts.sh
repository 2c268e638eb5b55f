#!/bin/busybox sh
# shellcheck shell=dash
# Builds a guest's file tree from the host's, then becomes the agent.
set -e

share() {
    mkdir -p "$2"
    mount -t 9p -o "trans=virtio,version=9p2000.L,msize=512000,$3" "$1" "$2"
}

bind() {
    mkdir -p "/guest$2"
    mount -o bind "$1" "/guest$2"
}

# Caching makes programs start quickly but hides changes, so only the system's files get it.
share system /guest ro,cache=loose
share live /live ro,cache=mmap
share out /out cache=mmap
for path in /live/*; do
    case ${path#/live} in
    /usr | /etc | /proc | /sys | /dev | /run | /tmp | /lost+found) ;;
    *) if [ -d "$path" ] && [ ! -L "$path" ]; then bind "$path" "${path#/live}"; fi ;;
    esac
done

mount -t proc proc /guest/proc
mount -t sysfs sys /guest/sys
mount -t devtmpfs dev /guest/dev
mkdir /guest/dev/shm /guest/dev/pts
mount -t devpts pts /guest/dev/pts
ln -s /proc/self/fd /guest/dev/fd
ln -s fd/0 /guest/dev/stdin
ln -s fd/1 /guest/dev/stdout
ln -s fd/2 /guest/dev/stderr
for path in /dev/shm /tmp; do mount -t tmpfs tmp "/guest$path"; done
mount -t tmpfs -o mode=755 tmp /guest/run

while IFS= read -r path; do bind "/live$path" "$path"; done </lab/visible
bind /lab /run/lab
bind /out /run/out
bind /out "$(cat /lab/out-path)"

# Not chroot, after which the kernel refuses new user namespaces.
cd /guest
mount -o move . /
exec chroot . /bin/bash /run/lab/agent.sh
