# shellcheck shell=bash
# Giving space back: shrink beside pg_repack, and what an application beside it feels.

scattered='abs(hashint8(-id)) % 10 < 7'
shrink() { in_run sql 'SET client_min_messages = warning' "CALL vacuum_ext.shrink('t')"; }
repack() { quietly pg_repack --table t run; }

# Debian's package, unpacked into our copy of Debian's server.
stage_repack() {
    quietly env -C "$scratch" apt-get download postgresql-15-repack
    dpkg --extract "$scratch"/postgresql-15-repack_*.deb "$dir/server"
}

# Of database "run", with its sort files.
disk_mb() { { du --summarize --total --apparent-size -k "$@" 2>/dev/null || true; } | awk 'END { print $1 / 1024 }'; }

# Takes `shrink` or `repack`. Sets `ms`, `wal_mb`, `extra_mb` and `after_mb`.
measure_space() {
    local digest='SELECT count(*), sum(hashtext(t::text)) FROM t' rows folders before start started job
    clone
    [[ $1 != repack ]] || in_run sql 'CREATE EXTENSION pg_repack'
    rows=$(in_run sql "$digest")
    folders=("$cluster/data/$(in_run sql "SELECT pg_relation_filepath('t')" | xargs dirname)"
        "$cluster/data/base/pgsql_tmp")
    before=$(disk_mb "${folders[@]}")
    start=$(sql CHECKPOINT 'SELECT pg_current_wal_insert_lsn()')
    started=$EPOCHREALTIME
    { "$1" && echo "$EPOCHREALTIME" >"$scratch/ended"; } &
    job=$!
    while kill -0 "$job" 2>/dev/null; do
        disk_mb "${folders[@]}"
        sleep 0.05
    done >"$scratch/disk"
    wait "$job"
    ms=$(calc "($(<"$scratch/ended") - $started) * 1000")
    wal_mb=$(sql "SELECT (pg_current_wal_insert_lsn() - '$start') / 1048576")
    extra_mb=$(calc "$(sort -g "$scratch/disk" | tail -n 1) - $before")
    after_mb=$(in_run sql "SELECT pg_total_relation_size('t') / 1048576.0")
    expect "the rows after $1" "$(in_run sql "$digest")" "$rows"
    in_run sql "SELECT bt_index_check('t_pkey', heapallindexed => true)" >/dev/null
}

# Takes a case, the rows to delete, and the goal for the time.
race_repack() {
    local pair core_ms=() our_ms=() core_wal=() our_wal=() core_extra=() our_extra=() core_after=() our_after=()
    use_template space "$(scaled 2000000)" large_every=0 "deleted=$2"
    for ((pair = 0; pair < ${PAIRS:-3}; pair++)); do
        measure_space repack
        core_ms+=("$ms") core_wal+=("$wal_mb") core_extra+=("$extra_mb") core_after+=("$after_mb")
        measure_space shrink
        our_ms+=("$ms") our_wal+=("$wal_mb") our_extra+=("$extra_mb") our_after+=("$after_mb")
    done
    record_pairs "$1" ms core_ms our_ms "$3"
    record_pairs "$1" 'MB of WAL' core_wal our_wal
    record "$1" 'peak of extra disk, MB' "$(median "${core_extra[@]}")" "$(median "${our_extra[@]}")" -
    record_pairs "$1" 'MB afterwards' core_after our_after 0.91..
}

# pgbench updates small and large values of the table that shrinks. The server logs each long wait.
shrink_under_load() {
    local rows job waits before
    rows=$(scaled 500000)
    use_template space "$rows" large_every=50 "deleted=$scattered"
    clone
    before=$(in_run sql "SELECT pg_total_relation_size('t') / 1048576.0")
    printf '%s\n' "\\set id random(1, $rows)" 'UPDATE t SET n = n + 1 WHERE id = :id' >"$scratch/small"
    printf '%s\n' "\\set id 50 * random(1, $rows / 50)" \
        'UPDATE t SET body = repeat(md5(body), 200) WHERE id = :id' >"$scratch/large"
    waits=$(grep -c 'still waiting for' "$cluster/log" || true)
    shrink &
    job=$!
    while kill -0 "$job" 2>/dev/null; do
        PGOPTIONS='-c log_lock_waits=on -c deadlock_timeout=200ms -c synchronous_commit=off' \
            quietly pgbench --no-vacuum --client 4 --rate 1000 --time 1 --file "$scratch/small@9" \
            --file "$scratch/large" --log --log-prefix "$scratch/pgbench" run
        # A transaction's time, less the wait for its client to be free.
        awk '{ print ($3 - $7) / 1000 }' "$scratch"/pgbench.*
        rm "$scratch"/pgbench.*
    done >"$scratch/latencies"
    wait "$job"
    record 'beside pgbench' 'lock waits over 200 ms' - $(($(grep -c 'still waiting for' "$cluster/log" || true) - waits)) - ..0
    record 'beside pgbench' 'slowest update, ms' - "$(sort -g "$scratch/latencies" | tail -n 1)" - ..200
    record 'beside pgbench' 'MB before' - "$before" -
    record 'beside pgbench' 'MB afterwards' - "$(in_run sql "SELECT pg_total_relation_size('t') / 1048576.0")" -
}

section_space() {
    begin_section space "durable; core is pg_repack, and ratio is its figure over that of shrink"
    restart durable
    if [[ $PG == 15 ]]; then
        stage_repack
        race_repack 'oldest fifth deleted' "id <= $(scaled 400000)" 0.5..
        race_repack '70% deleted all over' "$scattered" 0.25..
    else
        say "The race with pg_repack needs PG=15, for which Debian has it"
    fi
    shrink_under_load
}
