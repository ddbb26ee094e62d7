#!/bin/sh
# Installs this folder's KeelMQ daemons on this host, and starts them. Run it as root:
#
#     sh install [FILE...]
#
# It may be run again, and restarts nothing. It installs the newest certificate. Any other file
# that the host has already is kept, unless it is named. What is replaced stays as FILE.previous.
# With DESTDIR set, it writes under that folder, and neither adds a user nor calls systemd.
set -eu

root=${DESTDIR:-}
case $root in '' | /*) ;; *) root=$PWD/$root ;; esac
etc=$root/etc/keelmq
units=$root/etc/systemd/system
venv=$root/opt/keelmq
cd -- "$(dirname -- "$0")"

fail() {
    printf 'install: %s\n' "$1" >&2
    exit 1
}

# Takes a file, its place, its mode and its group. A daemon never sees half of it.
put() {
    cmp -s "$1" "$2" && return
    if [ -e "$2" ]; then
        case " certificate $named " in
            *" ${5:-$1} "*) cp -p "$2" "$2.previous" ;;
            *)
                printf 'Kept %s, which differs. To replace it: sh install %s\n' "$2" "$1"
                return
                ;;
        esac
    fi
    (umask 077 && cp "$1" "$2.new")
    [ -n "$root" ] || chown "root:$4" "$2.new"
    chmod "$3" "$2.new"
    mv -f "$2.new" "$2"
    printf 'Wrote %s\n' "$2"
}

named=$*
for file in "$@"; do
    case $file in
        */*) ;;
        *.toml | *.service | cluster.token) [ -f "$file" ] && continue ;;
    esac
    fail "this folder has no config file, unit or token named $file"
done
for certificate in certificates/*.pem; do :; done
for file in host.json ca.pem auth.toml cluster.token broker.toml "$certificate"; do
    [ -f "$file" ] || fail "$file is missing: copy the whole folder"
done
if [ -z "$root" ]; then
    [ "$(id -u)" = 0 ] || fail "run this as root"
    command -v systemctl > /dev/null || fail "this host has no systemd"
fi
if [ -e "$etc/ca.pem" ] && ! cmp -s ca.pem "$etc/ca.pem"; then
    fail "$etc belongs to another cluster, so nothing was changed"
fi
if [ -e "$etc/host.json" ] && ! cmp -s host.json "$etc/host.json"; then
    fail "$etc was installed from another host's folder, so nothing was changed"
fi

umask 022
if [ ! -x "$venv/bin/keelmq" ]; then
    [ -f requirements.txt ] ||
        fail "install KeelMQ in the virtual environment $venv, and run this again"
    "${PYTHON:-python3}" -m venv "$venv"
    "$venv/bin/pip" install --quiet --disable-pip-version-check --requirement requirements.txt
fi

mkdir -p "$etc" "$units"
chmod 750 "$etc"
if [ -z "$root" ]; then
    getent group keelmq > /dev/null || groupadd --system keelmq
    getent passwd keelmq > /dev/null ||
        useradd --system --gid keelmq --home-dir /var/lib/keelmq --shell /usr/sbin/nologin keelmq
    chown root:keelmq "$etc"
fi
for file in host.json ca.pem cluster.token *.toml; do
    put "$file" "$etc/$file" 640 keelmq
done
put "$certificate" "$etc/host.pem" 640 keelmq certificate
for file in keelmq@*.service; do
    put "$file" "$units/$file" 644 root
done

if [ -z "$root" ]; then
    systemctl daemon-reload
    systemctl enable --now keelmq@*.service
    echo "Started. To read the logs: journalctl --unit 'keelmq@*'"
fi
