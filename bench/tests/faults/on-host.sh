#!/bin/sh
# fabbench, as the profile of this lab host has it: with that host's libraries, limits and build.
# shellcheck source=/dev/null
. /run/profile
exec "${PROGRAM:?}" "$@"
