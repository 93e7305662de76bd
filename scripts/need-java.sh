#!/bin/sh
# Spark needs Java 17 or later. Install it where that takes no password; otherwise print the line that does.
major=$("${JAVA_HOME:+$JAVA_HOME/bin/}java" -version 2>&1 | sed -n 's/.* version "\([0-9]*\).*/\1/p')
[ "${major:-0}" -ge 17 ] && exit 0

root=yes
if command -v apt-get >/dev/null; then
    install="apt-get update && apt-get install -y openjdk-17-jre-headless || apt-get install -y default-jre-headless"
elif command -v dnf >/dev/null; then
    install="dnf install -y java-21-openjdk-headless"
elif command -v brew >/dev/null; then
    install="brew install openjdk@17 && brew link --force openjdk@17" root=no
else
    echo "Spark needs Java 17 or later. Install it with: conda install -c conda-forge openjdk=17" >&2
    exit 1
fi

if [ $root = no ] || [ "$(id -u)" = 0 ]; then exec sh -c "$install"; fi
if sudo -n true 2>/dev/null; then exec sudo sh -c "$install"; fi
echo "Spark needs Java 17 or later. Install it with: sudo sh -c '$install'" >&2
exit 1
