#!/bin/sh
# fabbench, as the profile of this lab host has it: with that host's libraries, limits and build.
# shellcheck source=/dev/null
. /run/profile
[ -z "${MAY_LOCK-}" ] || exec "${PROGRAM:?}" "$@"
# An ordinary user is held to memlock, and the adapter model holds root to it too.
exec setpriv --bounding-set=-ipc_lock --inh-caps=-ipc_lock "${PROGRAM:?}" "$@"
