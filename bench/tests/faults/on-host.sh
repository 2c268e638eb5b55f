#!/bin/sh
# fabbench, as the profile of this lab host has it: with that host's libraries, limits and build.
# shellcheck source=/dev/null
. /run/profile
[ -z "${MAY_LOCK-}" ] || exec "${PROGRAM:?}" "$@"
# Without this capability root is held to memlock, like an ordinary user.
exec setpriv --bounding-set=-ipc_lock --inh-caps=-ipc_lock "${PROGRAM:?}" "$@"
