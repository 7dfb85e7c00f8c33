# shellcheck shell=bash
# Databases of many tables: what a job costs beside the work, and how that grows with their number.

job() { echo "CALL vacuum_ext.maintain(jobs => 2, and_analyze => false, fail_on => 'incomplete'${1:-})"; }

# Runs a command against database "run", connections included. Sets `ms`.
time_command() {
    local start=$EPOCHREALTIME
    in_run quietly "$@"
    ms=$(calc "($EPOCHREALTIME - $start) * 1000")
}

# The pages of the users' tables that are not all-visible, and the entries of their indexes.
work_left() {
    in_run sql "SELECT sum(pg_relation_size(oid) / 8192 - (pg_visibility_map_summary(oid)).all_visible)
                    FILTER (WHERE relkind = 'r'), sum(reltuples::int8) FILTER (WHERE relkind = 'i')
                FROM pg_class WHERE relnamespace = 'public'::regnamespace AND relkind IN ('r', 'i')"
}

# Takes a case, its goal, our statement, and core's command. The ratio is core's time over ours.
race_commands() {
    local pair expected core_ms=() our_ms=()
    for ((pair = 0; pair < ${PAIRS:-3}; pair++)); do
        clone
        time_command "${@:4}"
        core_ms+=("$ms")
        expected=$(work_left)
        clone
        time_command sql "$3"
        our_ms+=("$ms")
        expect "what is left of $1" "$(work_left)" "$expected"
    done
    record_pairs "$1" ms core_ms our_ms "$2"
}

# Takes a case, and a statement that keeps to 16 MB of WAL a second.
record_wal_rate() {
    local start
    clone
    start=$(sql 'SELECT pg_current_wal_insert_lsn()')
    ms=$(times_of "$2")
    record "$1" 'MB of WAL a second' - \
        "$(sql "SELECT (pg_current_wal_insert_lsn() - '$start') / 1048.576 / $ms")" - 13.6..18.4
}

# Takes a case and statements to run first. Counts the buffers that a new connection's advise reads.
record_advise_cost() {
    local plan
    plan=$(in_run sql "${@:2}" 'EXPLAIN (ANALYZE, BUFFERS) SELECT count(*) FROM vacuum_ext.advise()')
    record "$1" buffers - "$(grep -m 1 Buffers <<<"$plan" | grep -oE '(hit|read)=[0-9]+' |
        awk -F = '{ sum += $2 } END { print sum }')" -
}

section_many() {
    begin_section many "core is vacuumdb -j2, or VACUUM for the partitions; ratio is core over ours"
    use_template many 100 "tables=$(scaled 2000)"
    race_commands '2,000 tiny tables' 1.. "$(job)" vacuumdb --jobs 2
    use_template many "$(scaled 100000)" tables=100
    race_commands '100 medium tables' 1.5.. "$(job)" vacuumdb --jobs 2
    use_template partitions 0 "tables=$(scaled 4000)"
    race_commands '4,000 empty partitions' 0.67.. "CALL vacuum_ext.run('t')" sql 'VACUUM t'

    use_template many 10000 tables=300
    clone
    in_run sql 'CALL vacuum_ext.maintain()' 'CALL vacuum_ext.maintain()'
    record_advise_cost 'advise, 300 unchanged tables'
    record_advise_cost 'advise again in that connection' 'SELECT FROM vacuum_ext.advise()'

    restart cpu full_page_writes=on
    use_template many "$(scaled 100000)" tables=8
    record_wal_rate "max_wal_rate 16MB, 2 jobs" "$(job ", max_wal_rate => '16MB'")"
    use_template many "$(scaled 800000)" tables=1
    record_wal_rate "max_wal_rate 16MB, 2 workers" "CALL vacuum_ext.run('t1', workers => 2, max_wal_rate => '16MB')"
}

# Makes database "run" grow to so many tables, and gives each a dead row. A clone would take longer.
grow_to() {
    in_run run_psql <<END
SELECT format('CREATE TABLE t%s (id int)', n) FROM generate_series(1, $1) n WHERE to_regclass('t' || n) IS NULL \gexec
SELECT format('INSERT INTO t%s VALUES (1), (2); DELETE FROM t%1\$s WHERE id = 1', n) FROM generate_series(1, $1) n \gexec
SELECT format('VACUUM ANALYZE %s', oid::regclass) FROM pg_class WHERE relkind = 'r' AND oid < 16384 \gexec
END
}

# Sets `ms`, and `private_mb` for the peak of the job's processes together.
measure_job() {
    local client kb peak=0 postmaster
    postmaster=$(head -n 1 "$cluster/data/postmaster.pid")
    times_of "$(job)" >"$scratch/ms" &
    client=$!
    while kill -0 "$client" 2>/dev/null; do
        # A process may go while we look.
        kb=$(pgrep --parent "$postmaster" --full 'vacuum_ext job| run ' | sed 's|.*|/proc/&/status|' |
            xargs -r cat 2>/dev/null | awk '/^RssAnon/ { sum += $2 } END { print sum + 0 }') || true
        ((kb < peak)) || peak=$kb
        sleep 0.1
    done
    wait "$client"
    ms=$(<"$scratch/ms") private_mb=$(calc "$peak / 1024")
    expect "pages that the job has left" "$(work_left)" '0|'
}

# Each call has a new connection, as a monitor's may.
record_health() {
    local call times=()
    sql 'SET client_min_messages = error' 'DROP ROLE IF EXISTS watcher' 'CREATE ROLE watcher LOGIN IN ROLE pg_monitor'
    in_run sql "BEGIN; LOCK t1; PREPARE TRANSACTION 'in the way'"
    for ((call = 0; call < 7; call++)); do
        times+=("$(PGUSER=watcher times_of 'SELECT * FROM vacuum_ext.health()')")
    done
    in_run sql "ROLLBACK PREPARED 'in the way'"
    record "$1" ms - "$(median "${times[@]}")" - ..100
}

# The store at its largest, over enough jobs to fill it several times.
record_history_size() {
    local night bytes most=0
    for ((night = 0; night < 40; night++)); do
        in_run quietly sql "$(job ', disable_page_skipping => true')"
        bytes=$(in_run sql "SELECT sum(pg_total_relation_size(oid)) FROM pg_class
                            WHERE relnamespace = 'vacuum_ext'::regnamespace AND relkind = 'm'")
        ((bytes < most)) || most=$bytes
    done
    record "$1" 'MB of history' - "$(calc "$most / 1048576")" - ..64
}

section_crowd() {
    local few_ms few_mb
    begin_section crowd "maintain(jobs => 2) on tables of one page, each with a dead row"
    use_template many 0 tables=0
    restart cpu max_prepared_transactions=1
    clone
    grow_to "$(scaled 10000)"
    measure_job
    few_ms=$ms few_mb=$private_mb
    record '10,000 tables' ms - "$ms" -
    record '10,000 tables' 'peak private MB' - "$private_mb" -
    record_health 'health(), one of them locked'
    record_history_size '10,000 tables, 40 jobs'
    grow_to "$(scaled 50000)"
    measure_job
    record '50,000 tables' ms - "$ms" -
    record '50,000 tables' 'peak private MB' - "$private_mb" -
    record 'five times the tables' 'times as long' - "$(calc "$ms / $few_ms")" - ..5
    record 'five times the tables' 'times the memory' - "$(calc "$private_mb / $few_mb")" - ..5
    sql 'DROP DATABASE run'
}
