# shellcheck shell=bash
# What the launcher costs with nothing to do, how it lasts, and how long anybody waits for it.

launcher_pid() { sql 'SELECT pid FROM vacuum_ext.launcher'; }
cpu_ticks() { awk '{ print $14 + $15 }' "/proc/$1/stat"; }
# The postmaster is charged with the time of the workers that have ended.
workers_ticks() { awk '{ print $16 + $17 }' "/proc/$(head -n 1 "$cluster/data/postmaster.pid")/stat"; }
private_kb() { awk '$1 == "RssAnon:" { print $2 }' "/proc/$1/status"; }
until_true() { until [[ $(sql "$1") == t ]]; do sleep 0.1; done; }
until_idle() { until_true "SELECT tables_due = 0 AND NOT EXISTS (SELECT FROM pg_stat_activity WHERE backend_type = 'vacuum_ext worker') FROM vacuum_ext.launcher"; }
for_each_table() { echo "DO \$\$ BEGIN FOR i IN 1..100 LOOP EXECUTE format('$1', i); END LOOP; END \$\$"; }

make_tenants() {
    local tenant
    sql 'CREATE DATABASE tenant1'
    PGDATABASE=tenant1 sql "$(for_each_table 'CREATE TABLE t%s WITH (autovacuum_vacuum_threshold = 1,
        autovacuum_analyze_threshold = 1000) AS SELECT 0 AS n')" 'VACUUM (FREEZE, ANALYZE)'
    for ((tenant = 2; tenant <= $1; tenant++)); do
        sql "CREATE DATABASE tenant$tenant TEMPLATE tenant1 STRATEGY file_copy"
    done
}

measure_rest() {
    local pid ticks used='SELECT pg_snapshot_xmax(pg_current_snapshot()), pg_current_wal_insert_lsn() - pg_lsn(0)' before after
    pid=$(launcher_pid)
    read -ra before < <(run_psql --field-separator ' ' --command "$used")
    sleep 1
    ticks=$(($(cpu_ticks "$pid") + $(workers_ticks)))
    sleep 40
    ticks=$(($(cpu_ticks "$pid") + $(workers_ticks) - ticks))
    read -ra after < <(run_psql --field-separator ' ' --command "$used")
    record "$1" 'percent of a core' - "$(calc "100 * $ticks / $(getconf CLK_TCK) / 40")" - ..1
    record "$1" 'XIDs' - $((after[0] - before[0])) - ..0
    record "$1" 'WAL, bytes' - $((after[1] - before[1])) - ..0
    record "$1" 'worker slots' - "$(sql "SELECT count(*) FROM pg_stat_activity WHERE backend_type ~ 'vacuum_ext'")" - ..1
}

# Takes the number of databases. Each of their tables gets a run.
dirty_every_table() {
    local tenant
    for ((tenant = 1; tenant <= $1; tenant++)); do
        printf '%s\n' "\\connect tenant$tenant" "$(for_each_table "UPDATE t%1\$s SET n = n + 1; UPDATE t%1\$s SET n = n + 1");"
    done | run_psql
    sleep 2
    until_true 'SELECT tables_due + tables_running = 0 FROM vacuum_ext.launcher'
}

measure_growth() {
    local sizes=() early late runs=0 tenant
    for _ in {1..10}; do
        dirty_every_table "$2"
        sizes+=("$(private_kb "$(launcher_pid)")")
    done
    for ((tenant = 1; tenant <= $2; tenant++)); do
        runs=$((runs + $(PGDATABASE=tenant$tenant sql 'SELECT sum(vacuum_count) FROM pg_stat_user_tables')))
    done
    record "$1" 'runs' - "$runs" -
    # It varies with the rows of history that wait to be written. A leak would raise the least.
    early=$(printf '%s\n' "${sizes[@]:0:5}" | sort -n | head -n 1)
    late=$(printf '%s\n' "${sizes[@]:5}" | sort -n | head -n 1)
    record "$1" 'least kB in each half' "$early" "$late" "$(calc "$late / $early")" ..1.05
    record "$1" 'most kB' - "$(printf '%s\n' "${sizes[@]}" | sort -n | tail -n 1)" -
}

measure_watching() {
    local half whole locker
    sql 'CREATE ROLE watcher LOGIN IN ROLE pg_monitor'
    PGDATABASE=tenant1 quietly sql 'BEGIN' 'LOCK t1' 'SELECT pg_sleep(3)' &
    locker=$!
    until_true "SELECT count(*) > 0 FROM pg_locks WHERE mode = 'AccessExclusiveLock'"
    record "$1" 'health(), ms' - "$(PGUSER=watcher median_ms 'SELECT * FROM vacuum_ext.health()')" - ..100
    wait "$locker"
    half=$(median_ms "SELECT count(*) FROM vacuum_ext.preview(databases => '{tenant*[02468]}')")
    whole=$(median_ms "SELECT count(*) FROM vacuum_ext.preview(databases => '{tenant*}')")
    record "$1" 'preview() of half and all, ms' "$half" "$whole" "$(calc "$whole / $half")" ..2.2
}

# Each time in a new connection.
median_ms() {
    local times=()
    for _ in 1 2 3; do times+=("$(sql '\timing on' "$1" | sed -n 's/^Time: \([0-9.]*\) ms.*/\1/p')"); done
    median "${times[@]}"
}

measure_reaction() {
    local -x PGDATABASE=tenant$2
    local count started
    count=$(sql "SELECT pg_stat_get_vacuum_count('t1'::regclass)")
    sql 'UPDATE t1 SET n = 1' 'UPDATE t1 SET n = 2'
    started=$EPOCHREALTIME
    until_true "SELECT pg_stat_get_vacuum_count('t1'::regclass) > $count"
    record "$1" 'seconds until a run' - "$(calc "$EPOCHREALTIME - $started")" - ..10
}

# Takes a case and a command, which meets a run that would take an hour.
record_wait() {
    local started
    until_true "SELECT count(*) = 1 FROM pg_stat_progress_vacuum WHERE datname = '$2'"
    started=$EPOCHREALTIME
    "${@:3}"
    record "$1" 'seconds' - "$(calc "$EPOCHREALTIME - $started")" - ..1
}

measure_waits() {
    quietly sql 'SELECT vacuum_ext.stop()' 'CREATE DATABASE slow'
    PGDATABASE=slow sql 'CREATE TABLE t WITH (autovacuum_analyze_threshold = 1000000) AS SELECT generate_series(1, 300000) id' \
        'DELETE FROM t WHERE id % 2 = 0'
    quietly sql CHECKPOINT "SELECT vacuum_ext.start('{slow*}', '{t}', cost_delay_ms => 100, cost_limit => 1, max_cost_limit => 1)"
    record_wait 'ALTER TABLE' slow run_psql --dbname slow --command 'ALTER TABLE t ADD note text'
    record_wait 'a copy of the template' slow sql 'CREATE DATABASE slow_copy TEMPLATE slow'
    record_wait 'DROP DATABASE' slow sql 'DROP DATABASE slow'
    record_wait 'a fast shutdown' slow_copy stop_cluster "$cluster"
}

section_idle() {
    local databases name main=$cluster
    databases=$(scaled 100)
    name="$((databases * 100)) tables in $databases databases"
    begin_section idle "the launcher alone, since autovacuum's own visits would hide what it uses"
    stop_cluster "$cluster"
    create_cluster "$dir/idle"
    start_cluster autovacuum=off autovacuum_naptime=10 fsync=off checkpoint_timeout=1d
    make_tenants "$databases"
    quietly sql 'CREATE EXTENSION vacuum_ext' 'SELECT vacuum_ext.start()'
    measure_growth "$name" "$databases"
    # The hour's row comes within a minute, and the server logs its running transactions after that.
    sleep 80
    until_idle
    measure_rest "$name"
    measure_reaction "$name" "$databases"
    measure_watching "$name"
    measure_waits
    rm -rf "$dir/idle"
    use_cluster "$main"
}
