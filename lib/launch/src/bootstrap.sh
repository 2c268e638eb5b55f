# shellcheck shell=sh
# Runs under sh on each ssh host, and becomes that host's agent.
# The launcher sets these first: named (the user's choice of binary, or empty), path, stamp
# (size, modification time and owner of the launcher's binary), size, owner and machine.
: "${named?} ${path?} ${stamp?} ${size?} ${owner?} ${machine?}"

part=
say() { printf '\n@fabbench %s\n' "$*"; }
refuse() { rm -f "$part"; say refused "$*"; exit 1; }
run() { say run "$1"; exec "$1" agent; }
is_whole() { [ -x "$1" ] && [ "$(stat -c %s "$1")" = "$size" ]; }

# Makes the folder if need be, and checks that no other user can change it or swap it.
private() {
    (umask 077 && mkdir -p "$1") 2>/dev/null || return
    case $(stat -c '%u %A' "$1") in "$me drwx--"[-S]---) ;; *) return 1 ;; esac
    case $(stat -L -c '%u %A' "${1%/*}/") in
        "$me d"????-??-? | "0 d"????-??-? | "$me d"*t | "0 d"*t) ;;
        *) return 1 ;;
    esac
}

# Each piece is acknowledged, so that a slow copy is not taken for a dead one.
receive() {
    say send
    left=$size
    while [ "$left" -gt 0 ]; do
        piece=$((left < 262144 ? left : 262144))
        complaint=$(dd bs=$piece count=1 iflag=fullblock 2>&1 >>"$1") || refuse "$complaint"
        left=$((left - piece))
        say got
    done
    is_whole "$1" || refuse "the copy was cut short"
}

say shell
[ -z "$named" ] || run "$named"
[ "$(stat -L -c '%s %Y %u' "$path" 2>/dev/null)" != "$stamp" ] || [ ! -x "$path" ] || run "$path"
[ "$(uname -m)" = "$machine" ] || refuse "the host is $(uname -m), and this binary is for $machine"

say hash
read -r hash || exit
me=$(id -u)
case $(stat -L -c '%s %u' "$path" 2>/dev/null) in "$size $me" | "$size 0" | "$size $owner")
    [ "$(sha256sum <"$path")" != "$hash  -" ] || [ ! -x "$path" ] || run "$path"
esac

trap 'rm -f "$part"' EXIT
trap 'exit 1' HUP INT PIPE TERM
for cache in "${XDG_CACHE_HOME:-$HOME/.cache}/fabbench" "${TMPDIR:-/tmp}/fabbench-$me"; do
    private "$cache" || continue
    copy=$cache/$hash/fabbench
    ! is_whole "$copy" || run "$copy"
    part=$(mktemp "$cache/part.XXXXXXXX" 2>/dev/null) || continue
    chmod 700 "$part"
    # This fails on a noexec mount.
    [ -x "$part" ] || { rm -f "$part"; continue; }
    receive "$part"
    find "$cache" -mindepth 1 -maxdepth 1 -mtime +30 -exec rm -rf {} + 2>/dev/null
    # On a shared home another host may get there first, and be running its copy already.
    mkdir -p "$cache/$hash"
    ln "$part" "$copy" 2>/dev/null || is_whole "$copy" || mv -f "$part" "$copy"
    rm -f "$part"
    run "$copy"
done
refuse "neither ~/.cache/fabbench nor $cache is private, writable and free of noexec"
