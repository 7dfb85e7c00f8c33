# shellcheck shell=bash
# Two clusters side by side, each on half of the cores, with the same application at a fixed rate.
# Both have a tuned autovacuum, and "ours" has the launcher too.

twins=(core ours)
application=$repo/bench/workloads/day

# Takes a twin, and runs the rest of its arguments against that.
in_twin() {
    local cluster=$dir/$1
    local -x PGHOST=$cluster
    "${@:2}"
}

# Runs a function for both twins at once, with the twin as its first argument.
both() {
    local twin pid pids=()
    for twin in "${twins[@]}"; do
        in_twin "$twin" "$1" "$twin" "${@:2}" &
        pids+=($!)
    done
    for pid in "${pids[@]}"; do wait "$pid"; done
}

cores_of() {
    local half=$(($(nproc) / 2))
    ((half > 0)) || die "twin clusters need two cores"
    if [[ $1 == core ]]; then echo "0-$((half - 1))"; else echo "$half-$((2 * half - 1))"; fi
}

start_twin() {
    start_cluster
    quietly taskset -pc "$(cores_of "$1")" "$(head -n 1 "$cluster/data/postmaster.pid")"
    sql 'SELECT pid FROM pg_stat_activity WHERE pid <> pg_backend_pid()' |
        xargs -n 1 taskset -pc "$(cores_of "$1")" >/dev/null
}

build_application() {
    create_cluster "$cluster" --data-checksums
    {
        cat "$application/tuning.conf"
        printf '%s\n' 'shared_buffers = 128MB' 'max_wal_size = 4GB' 'log_autovacuum_min_duration = 0' \
            'shared_preload_libraries = pg_stat_statements' 'pg_stat_statements.track_planning = on' "$@"
    } >>"$cluster/data/postgresql.conf"
    start_cluster autovacuum=off fsync=off
    sql 'CREATE EXTENSION pg_stat_statements' 'CREATE EXTENSION amcheck' 'CREATE ROLE app LOGIN SUPERUSER'
    PGOPTIONS="-c day.percent=$percent" run_psql --output /dev/null --file "$application/schema.sql"
    stop_cluster "$cluster"
}

# Takes the tables' size in percent, the arguments of start, and lines of postgresql.conf.
make_twins() {
    local twin
    percent=$1
    stop_cluster "$cluster"
    rm -rf "${dir:?}"/{core,ours}
    in_twin core build_application "${@:3}"
    cp -a "$dir/core" "$dir/ours"
    sync --file-system "$dir"
    for twin in "${twins[@]}"; do in_twin "$twin" start_twin "$twin"; done
    in_twin ours quietly sql 'CREATE EXTENSION vacuum_ext' "SELECT vacuum_ext.start($2)"
}

drop_twins() {
    local twin
    for twin in "${twins[@]}"; do
        cp "$dir/$twin/log" "$target_root/bench/$section-$twin.log"
        stop_cluster "$dir/$twin" immediate
        rm -rf "${dir:?}/$twin"
    done
}

# Takes a twin, a script, and pgbench's options.
play() {
    quietly taskset -c "$(cores_of "$1")" pgbench --no-vacuum --username app --random-seed 1 \
        --protocol prepared --define "percent=$percent" --file "$application/$2.pgbench" "${@:3}"
}

# The megabytes of WAL and of data that the cluster has written, and those of both that the
# application's statements account for. What is dirty is written first.
written() {
    local pages='SELECT buffers_checkpoint + buffers_clean + buffers_backend FROM pg_stat_bgwriter'
    # On 15 a new page counts as written twice.
    local grown="(SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables) / 8192"
    [[ $PG == 15 ]] || pages="SELECT sum(writes) FROM pg_stat_io WHERE object = 'relation'" grown=0
    # No statement accounts for a commit record, which has 34 bytes.
    sql CHECKPOINT CHECKPOINT 'SELECT pg_sleep(2)' "SELECT concat_ws(' ',
            (SELECT wal_bytes FROM pg_stat_wal) / 1048576, (($pages) - $grown) / 128.0,
            (coalesce(sum(wal_bytes), 0) + 34 * pg_snapshot_xmax(pg_current_snapshot())::text::numeric) / 1048576,
            coalesce(sum(shared_blks_dirtied), 0) / 128.0)
        FROM pg_stat_statements WHERE userid = 'app'::regrole" | tail -n 1
}

# Takes a twin and a name, under which it keeps what `written` says now.
note_written() { written >"$dir/$1/$2"; }

# Takes a twin, two such names, and an expression in wal, data, own_wal and own_data.
written_between() {
    cat "$dir/$1/$2" "$dir/$1/$3" | awk -v OFMT=%.10g "
        { wal = \$1 - wal; data = \$2 - data; own_wal = \$3 - own_wal; own_data = \$4 - own_data }
        END { print $4 }"
}

# What was put off is done, by core in both.
freeze_application() {
    [[ $1 == core ]] || quietly sql 'SELECT vacuum_ext.stop()'
    sql 'VACUUM (FREEZE) queue, accounts, events, log, documents'
}

check_application() {
    expect 'damage' "$(sql "SELECT count(*) FROM pg_stat_user_tables, verify_heapam(relid) WHERE schemaname = 'public'")" 0
    quietly sql "SELECT bt_index_check(indexrelid, true) FROM pg_stat_user_indexes
        WHERE schemaname = 'public' AND indexrelname <> 'documents_doc_idx'"
}

# Takes a case, a measure, a goal for ours over core's, and a command that gets each twin as an argument.
record_twins() {
    local core ours
    core=$(in_twin core "$4" core "${@:5}") ours=$(in_twin ours "$4" ours "${@:5}")
    record "$1" "$2" "$core" "$ours" "$(calc "$core > 0 ? $ours / $core : \"-\"")" "$3"
}

ask() { sql "$2"; }
