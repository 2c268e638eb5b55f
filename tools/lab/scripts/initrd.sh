#!/bin/busybox sh
# shellcheck shell=dash
# A guest's first process. It is cached with the kernel, so it only reaches the scratch folder.
set -e
/bin/busybox --install -s /bin
mkdir -p /proc /dev /lab
mount -t proc proc /proc
mount -t devtmpfs dev /dev
for module in /modules/*; do insmod "$module"; done
if [ "${lab_driver:?}" = siw ]; then insmod /siw.ko; fi
mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000 lab /lab
exec sh /lab/mounts.sh
