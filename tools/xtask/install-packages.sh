#!/bin/sh
# install-packages.sh PACKAGE...: installs them, as root, without starting their daemons, now or at
# the next boot. The lab starts its own sshd, munge and Slurm in private namespaces.
set -eu
policy=/usr/sbin/policy-rc.d
preset=/run/systemd/system-preset/00-fabbench.preset
made=$preset
# shellcheck disable=SC2086 # a list of paths without spaces
trap 'rm -f $made' EXIT
trap 'exit 130' HUP INT TERM

mkdir -p "${preset%/*}"
echo 'disable *' >"$preset"
# A machine's own policy stands.
if [ ! -e "$policy" ]; then
    made="$made $policy"
    printf '#!/bin/sh\nexit 101\n' >"$policy"
    chmod 755 "$policy"
fi

export DEBIAN_FRONTEND=noninteractive
apt-get -q update
apt-get -q -y -o DPkg::Lock::Timeout=300 install --no-install-recommends "$@"
