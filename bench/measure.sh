# shellcheck shell=bash
# The method: build a table once, clone it for every run, time one statement, check what it left.

settings=(shared_buffers=1GB maintenance_work_mem=512MB wal_buffers=64MB max_wal_size=16GB
    min_wal_size=2GB checkpoint_timeout=1d max_parallel_maintenance_workers=4 autovacuum=off)
cpu_profile=(fsync=off full_page_writes=off)
durable=

# Takes a profile, "cpu" or "durable", and settings that override the usual ones.
restart() {
    stop_cluster "$cluster"
    if [[ $1 == durable ]]; then
        durable=yes
        start_cluster "${settings[@]}" "${@:2}"
    else
        durable=
        start_cluster "${settings[@]}" "${cpu_profile[@]}" "${@:2}"
    fi
}

scaled() { echo $(($1 * SCALE / 100)); }
in_run() { PGDATABASE=run "$@"; }

# Takes a workload, its rows, and its other psql variables as name=value. Sets `template` to a
# database that holds the table. Templates lack the extension, so a kept one outlives any build.
# They lack statistics too, or autovacuum would clean them during the sections that turn it on.
use_template() {
    local file=$repo/bench/workloads/$1.sql variables=("rows=$2" "${@:3}")
    workload=$1
    template=$1_$2_$({ cat "$file" "$repo/bench/end_state.sql" && echo "$*"; } | cksum | cut -d' ' -f1)
    [[ ! $(sql "SELECT 1 FROM pg_database WHERE datname = '$template'") ]] || return 0
    sql 'SET client_min_messages = warning' 'DROP DATABASE IF EXISTS building' 'CREATE DATABASE building'
    run_psql --dbname building "${variables[@]/#/--set=}" --output /dev/null \
        --command "SET work_mem = '256MB'" --file "$file" \
        --command 'CREATE EXTENSION amcheck; CREATE EXTENSION pageinspect; CREATE EXTENSION pg_visibility' \
        --command 'SELECT pg_stat_force_next_flush()' --command 'SELECT pg_stat_reset()'
    sql "ALTER DATABASE building RENAME TO $template"
}

# Makes database "run": the template's bytes, none of them in shared buffers, after a checkpoint.
clone() {
    sql 'SET client_min_messages = warning' 'DROP DATABASE IF EXISTS run' \
        "CREATE DATABASE run TEMPLATE $template STRATEGY file_copy"
    in_run sql 'CREATE EXTENSION vacuum_ext'
    # What was written with fsync off must not compete for the disk.
    if [[ $durable ]]; then sync --file-system "$cluster"; fi
}

freezes() { [[ $workload == freeze ]] && echo true || echo false; }

# These two take further options, each after a comma. Neither side may leave work undone.
core_vacuum() { echo "VACUUM (TRUNCATE false, PARALLEL ${core_workers:-2}, FREEZE $(freezes)${1:-}) t"; }
our_vacuum() {
    echo "SELECT * FROM vacuum_ext.vacuum('t', truncate => false, strategy => 'complete'," \
        "workers => ${our_workers:-${WORKERS:-NULL}}, freeze => $(freezes)${1:-})"
}

# Runs statements in one new session, and prints each one's time in milliseconds.
times_of() { in_run sql '\timing on' "$@" | sed -n 's/^Time: \([0-9.]*\) ms.*/\1/p'; }

# Fails unless the table is as core's VACUUM left it, so core's must be the first to run. Every page
# and index is read after a statement's first serial and first parallel run. After the others, only
# the map and pg_class are compared.
check_end_state() {
    local thorough=true state expected seen="$template $durable ${1/workers => [1-9]/workers => NULL}"
    [[ ! ${checked[$seen]:-} ]] || thorough=false
    checked[$seen]=yes
    expected=$dir/$template.state
    # A kept cluster remembers core's end state.
    [[ $1 != VACUUM* || ! -e $expected ]] || thorough=false
    state=$(in_run run_psql --set "thorough=$thorough" --set "freeze=$(freezes)" \
        --file "$repo/bench/end_state.sql")
    [[ $1 != VACUUM* || -e $expected ]] || echo "$state" >"$expected"
    [[ $(head -n "$(wc -l <<<"$state")" "$expected") == "$state" ]] ||
        die "$workload did not end as under core (<) after $1"$'\n'"$(diff "$expected" - <<<"$state")"
}
declare -A checked

# The pages read in database "run", and those written by anybody. What is dirty is written first.
page_counts() {
    local written='SELECT buffers_checkpoint + buffers_clean + buffers_backend FROM pg_stat_bgwriter'
    [[ $PG == 15 ]] || written="SELECT sum(writes) FROM pg_stat_io WHERE object = 'relation'"
    # The checkpointer reports after it has answered, and before it answers again.
    in_run sql CHECKPOINT CHECKPOINT "SELECT concat_ws(' ', blks_read, ($written))
        FROM pg_stat_database WHERE datname = 'run'"
}

# Takes a statement and perhaps a SET to run before it. Sets `ms` and `wal_mb`, and in the durable
# profile `read_mb` and `written_mb` too.
measure() {
    local start before after
    clone
    if [[ $durable ]]; then read -ra before < <(page_counts); fi
    start=$(sql 'SELECT pg_current_wal_insert_lsn()')
    ms=$(times_of "${@:2}" "$1" | tail -n 1)
    wal_mb=$(sql "SELECT (pg_current_wal_insert_lsn() - '$start') / 1048576")
    if [[ $durable ]]; then
        read -ra after < <(page_counts)
        read_mb=$(calc "(${after[0]} - ${before[0]}) / 128")
        written_mb=$(calc "(${after[1]} - ${before[1]}) / 128")
    fi
    check_end_state "$1"
}

# As `measure`, with the median in `ms`. One run by default, as a throttled run is slow and steady.
measure_repeatedly() {
    local run times=()
    for ((run = 0; run < ${PAIRS:-1}; run++)); do
        measure "$@"
        times+=("$ms")
    done
    ms=$(median "${times[@]}")
}

# Alternates core's statement and ours. Sets the arrays `core_ms` and `our_ms`, and likewise for
# `wal`, `read` and `written`.
race() {
    local pair
    core_ms=() core_wal=() core_read=() core_written=()
    our_ms=() our_wal=() our_read=() our_written=()
    for ((pair = 0; pair < ${PAIRS:-3}; pair++)); do
        measure "$1"
        core_ms+=("$ms") core_wal+=("$wal_mb")
        core_read+=("${read_mb:-}") core_written+=("${written_mb:-}")
        measure "$2"
        our_ms+=("$ms") our_wal+=("$wal_mb")
        our_read+=("${read_mb:-}") our_written+=("${written_mb:-}")
    done
}
