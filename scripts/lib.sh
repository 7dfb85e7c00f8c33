# shellcheck shell=bash
# What the scripts share: the private servers, builds against them, and throwaway clusters.

set -euo pipefail
shopt -s inherit_errexit
# The server may run as another user, who must be able to read what we write.
umask 022

repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export VACUUM_EXT_HOME=${VACUUM_EXT_HOME:-/var/tmp/vacuum_ext-$(id -u)}
PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin

say() { printf '==> %s\n' "$*" >&2; }
die() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

# Runs a command, and shows its output only if it fails.
quietly() {
    local output
    output=$("$@" 2>&1) || die "$* failed:"$'\n'"$(tail -n 40 <<<"$output")"
}

# Dies unless the variable of this name holds a whole number above zero.
require_count() {
    [[ ${!1} =~ ^[1-9][0-9]{0,8}$ ]] || die "$1 must be a whole number above zero, not '${!1}'"
}

manifest_value() { sed -n "s/^$1 = \"=\?\(.*\)\"$/\1/p" "$repo/Cargo.toml"; }

is_root() { ((EUID == 0)); }
as_root() { if is_root; then "$@"; else sudo "$@"; fi; }

# PostgreSQL refuses to run as root, so root runs it as this user.
server_user=postgres
as_server_user() {
    if is_root; then
        setpriv --reuid "$server_user" --regid "$server_user" --init-groups env -C / "$@"
    else
        "$@"
    fi
}
give_to_server_user() { if is_root; then chown -R "$server_user:" "$@"; fi; }

exit_commands=
# Commands run last first, and a failing one does not stop the rest.
at_exit() {
    exit_commands="$(printf '%q ' "$@") || true; $exit_commands"
    trap 'eval "$exit_commands"' EXIT
    trap 'exit 130' INT TERM
}

# We run programs from the home, and its parent is open to everyone.
claim_home() {
    [[ $VACUUM_EXT_HOME == /* ]] || die "VACUUM_EXT_HOME must be an absolute path"
    mkdir -p "$VACUUM_EXT_HOME"
    [[ $(find "$VACUUM_EXT_HOME" -maxdepth 0 -type d -uid "$EUID" ! -perm /022) ]] ||
        die "$VACUUM_EXT_HOME is a link, someone else's, or writable by others." \
            "Set VACUUM_EXT_HOME to a directory of your own."
}

# Sets `scratch` to a new directory that goes when the script ends.
make_scratch() {
    claim_home
    scratch=$(mktemp -d "$VACUUM_EXT_HOME/tmp.XXXXXX")
    chmod 755 "$scratch"
    at_exit rm -rf "$scratch"
}

## Servers

server_dir() { echo "$VACUUM_EXT_HOME/pg$1"; }
server_pg_config() {
    case $1 in
    15) echo "$(server_dir 15)/usr/lib/postgresql/15/bin/pg_config" ;;
    16 | 17 | 18 | 15-assert | 18-assert) echo "$(server_dir "$1")/bin/pg_config" ;;
    *) die "unknown server '$1': choose 15, 16, 17, 18, 15-assert or 18-assert" ;;
    esac
}
major_of() { "$1" --version | sed -E 's/^PostgreSQL ([0-9]+).*/\1/'; }

# The full path of the user's PG_CONFIG, if we support its server.
chosen_pg_config() {
    local path
    path=$(command -v "${PG_CONFIG:-pg_config}") ||
        die "cannot find '${PG_CONFIG:-pg_config}'. Set PG_CONFIG to your server's pg_config," \
            "which Debian has in postgresql-server-dev-NN."
    [[ $(major_of "$path") == 1[5-8] ]] ||
        die "vacuum_ext needs PostgreSQL 15 to 18, and $path is $("$path" --version). Set PG_CONFIG."
    realpath --no-symlinks "$path"
}

## Builds

target_root=$(realpath -m "${CARGO_TARGET_DIR:-$repo/target}")
user_pgrx_config=${PGRX_HOME:-$HOME/.pgrx}/config.toml

# Tells apart servers that need builds of their own. A copy of a server has the same one.
fingerprint() {
    local build prefix=
    build=$("$1" --version --configure)
    if [[ $build =~ --prefix=([^\']+) ]]; then prefix=${BASH_REMATCH[1]}; fi
    cksum <<<"${build//"$prefix"/}" | cut -d' ' -f1
}

# Points cargo and pgrx at the server of this pg_config.
#
# pgrx rebuilds its bindings whenever its configuration changes. So a server that the user's own
# configuration names shares `target` with plain cargo, and any other has a directory below it.
build_against() {
    local entry config profile
    entry="pg$(major_of "$1") = \"$1\""
    unset PGRX_PG_CONFIG_PATH
    if grep -qsxF "$entry" "$user_pgrx_config"; then
        export CARGO_TARGET_DIR=$target_root PGRX_HOME=${user_pgrx_config%/*}
        return
    fi
    CARGO_TARGET_DIR=$target_root/pg$(major_of "$1")-$(fingerprint "$1")
    export CARGO_TARGET_DIR PGRX_HOME=$CARGO_TARGET_DIR/pgrx
    mkdir -p "$PGRX_HOME"
    config=$(printf '[configs]\n%s' "$entry")
    [[ $(cat "$PGRX_HOME/config.toml" 2>/dev/null) == "$config" ]] ||
        echo "$config" >"$PGRX_HOME/config.toml"
    # Most dependencies are the same for every server, and copying beats compiling them.
    for profile in debug release; do
        if [[ -d $target_root/$profile/deps && ! -d $CARGO_TARGET_DIR/$profile ]]; then
            mkdir "$CARGO_TARGET_DIR/$profile"
            cp -a "$target_root/$profile"/{deps,build,.fingerprint} "$CARGO_TARGET_DIR/$profile"
            # These hold another server's bindings, and cargo cannot tell.
            rm -rf "$CARGO_TARGET_DIR/$profile"/{deps,build,.fingerprint}/*{pgrx[-_]pg[-_]sys,vacuum_ext}*
        fi
    done
}

# Copies the source to $scratch/source, for a test that changes it. Call build_against first.
copy_source() {
    mkdir "$scratch/source"
    cp -r "$repo"/{Cargo.*,*.control,*.md,bench,build.rs,docs,lint,model,monitoring,pg_test,scripts,sql,src} \
        "$scratch/source"
    at_exit forget_builds
}

# Cargo cannot tell the library that another copy of the source leaves in `target` from this one's.
forget_builds() {
    env -C "$repo" cargo clean --quiet --profile dev --package vacuum_ext --package vacuum_ext_model
}

# Copies a private server to a directory and puts the copy's programs first on PATH. What is
# installed there disturbs no other run, and no other run disturbs it. Sets `staged_pg_config`.
stage_server() {
    local original
    original=$(server_pg_config "$1")
    staged_pg_config=$2${original#"$(server_dir "$1")"}
    rm -rf "$2"
    if [[ -d $(server_dir "$1")/conda-meta ]]; then
        # These programs do not look beside themselves: their installer writes paths into them.
        quietly micromamba create --yes --prefix "$2" --clone "$(server_dir "$1")"
    else
        cp -a "$(server_dir "$1")" "$2"
    fi
    [[ $(realpath "$("$staged_pg_config" --pkglibdir)") == "$(realpath "$2")"/* ]] ||
        die "the copy in $2 still uses the original's files"
    PG_CONFIG=$staged_pg_config DESTDIR='' "$repo/scripts/package" uninstall >/dev/null
    PATH=${staged_pg_config%/*}:$PATH
}

# As `stage_server`, with the extension installed. Further arguments go to `package build`.
stage_server_with_extension() {
    "$repo/scripts/setup" "$1"
    PG_CONFIG=$(server_pg_config "$1") "$repo/scripts/package" build "${@:3}"
    stage_server "$1" "$2"
    PG_CONFIG=$staged_pg_config DESTDIR='' "$repo/scripts/package" install "${@:3}" >/dev/null
}

## Clusters, made with the programs on PATH

# Makes a directory the cluster that psql and the functions below talk to.
use_cluster() {
    cluster=$1
    unset PGHOSTADDR PGSERVICE PGOPTIONS PGDATA
    export PGHOST=$cluster PGPORT=5432 PGUSER=postgres PGDATABASE=postgres
}

# Its only door is a socket in a private directory. Further arguments go to initdb.
create_cluster() {
    use_cluster "$1"
    mkdir -m 700 "$cluster"
    give_to_server_user "$cluster"
    quietly as_server_user initdb --pgdata "$cluster/data" --username postgres --auth trust \
        --encoding UTF8 --locale C --no-sync "${@:2}"
}

# Arguments are settings, as name=value.
start_cluster() {
    local options="-c listen_addresses='' -k '$cluster'" setting
    for setting; do options+=" -c $setting"; done
    at_exit stop_unless_kept "$cluster"
    # A server that outlives the script must not keep its callers' lock files open.
    as_server_user pg_ctl start --silent --timeout 600 --pgdata "$cluster/data" \
        --log "$cluster/log" --options "$options" 3>&- 4>&- 5>&- 6>&- 7>&- 8>&- 9>&- ||
        die "the server did not start:"$'\n'"$(tail "$cluster/log")"
}

# Takes a cluster and, if not "fast", a shutdown mode.
stop_cluster() {
    if as_server_user pg_ctl status --pgdata "$1/data" &>/dev/null; then
        as_server_user pg_ctl stop --silent --timeout 600 --pgdata "$1/data" --mode "${2:-fast}"
    fi
}

# A cluster that `kept_cluster` names outlives the script.
stop_unless_kept() { [[ $1 == "${kept_cluster:-}" ]] || stop_cluster "$1" immediate; }

# psql for scripts: bare values, and the first error is fatal.
run_psql() { psql --no-psqlrc --quiet --no-align --tuples-only --set ON_ERROR_STOP=1 "$@"; }

# Runs each argument as a statement of its own, all in one session.
sql() { run_psql "${@/#/--command=}"; }

## For the scripts that test

# Takes what is checked, the value found and the value wanted.
expect() { [[ $2 == "$3" ]] || die "$1: expected '$3', got '$2'"; }

# The number of rows in history, and a digest of them. A later version's new columns are NULL there.
history_digest() {
    sql "SET timezone = 'UTC'" "SELECT count(*), md5(string_agg(line, '' ORDER BY line COLLATE \"C\"))
        FROM vacuum_ext.history h, CAST(jsonb_strip_nulls(to_jsonb(h) - 'database') AS text) AS line"
}
