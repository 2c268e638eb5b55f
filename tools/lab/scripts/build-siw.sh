#!/bin/sh
# Builds the soft-iWARP driver, which Debian's kernels lack, as ./siw.ko.
# Its argument is a kernel release whose headers, kbuild and source are unpacked in ./tree.
set -eu
headers=$PWD/tree/usr/src/linux-headers-$1
source=$(basename tree/usr/src/linux-source-*.tar.xz .tar.xz)
siw=$source/drivers/infiniband/sw/siw

xz -dc -T0 "tree/usr/src/$source.tar.xz" | tar -x --occurrence=1 "$siw"
# The headers expect to be installed.
sed -i "s#include /usr/src#include $PWD/tree/usr/src#" "$headers/Makefile"
make -s -j"$(nproc)" -C "$headers" M="$PWD/$siw" CONFIG_RDMA_SIW=m modules
strip -g "$siw/siw.ko" -o siw.ko
