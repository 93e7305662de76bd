#!/bin/sh
# Install those of the named Debian packages whose programs are missing, where that takes no password.
missing=$(for name in "$@"; do command -v "$name" >/dev/null || printf ' %s' "$name"; done)
[ -z "$missing" ] && exit 0

if ! command -v apt-get >/dev/null; then
    echo "Install these with your package manager, or from conda-forge:$missing" >&2
    exit 1
fi
install="apt-get update && apt-get install -y --no-install-recommends$missing"
if [ "$(id -u)" = 0 ]; then exec sh -c "$install"; fi
if sudo -n true 2>/dev/null; then exec sudo sh -c "$install"; fi
echo "Install$missing with: sudo sh -c '$install'" >&2
exit 1
