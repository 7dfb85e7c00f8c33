# shellcheck shell=bash
# What a table's size does to time and memory.

section_small() {
    local warm_up=(
        'CREATE TEMPORARY TABLE t AS SELECT 1 AS i FROM generate_series(1, 10); CREATE INDEX ON t (i)'
        'DELETE FROM t')
    local core ours pair core_ms our_ms
    begin_section small "a table of 100 pages"
    use_template small 0
    core=$(core_vacuum) ours=$(our_vacuum)

    PAIRS=$((5 * ${PAIRS:-3})) race "$core" "$ours"
    record_extra_time 'first in its session'

    # A temporary table of the same name loads the library and fills the session's caches.
    core_ms=() our_ms=()
    for ((pair = 0; pair < 5 * ${PAIRS:-3}; pair++)); do
        measure "$core" "${warm_up[@]}" 'VACUUM t' 'DROP TABLE t'
        core_ms+=("$ms")
        measure "$ours" "${warm_up[@]}" "SELECT FROM vacuum_ext.vacuum('t')" 'DROP TABLE t'
        our_ms+=("$ms")
    done
    record_extra_time 'later in its session' ..1
}

record_extra_time() {
    record_pairs "$1" ms core_ms our_ms
    record "$1" 'ms more than core' - "$(calc "$(median "${our_ms[@]}") - $(median "${core_ms[@]}")")" - "${2:-}"
}

dynamic_memory_kb() { du --summarize --apparent-size -k "$cluster/data/pg_dynshmem" 2>/dev/null | cut -f1; }

# Samples a statement's memory as often as it can. Sets `shared_mb`, for dynamic shared memory, and
# `private_mb`, for the largest participant.
measure_memory() {
    local job idle shared=0 private=0 kb pid
    clone
    idle=$(dynamic_memory_kb)
    in_run sql "$@" >/dev/null &
    job=$!
    while kill -0 "$job" 2>/dev/null; do
        # A segment or a process may go while we look.
        kb=$(dynamic_memory_kb) || true
        ((kb - idle < shared)) || shared=$((kb - idle))
        for pid in $(sql "SELECT pid FROM pg_stat_activity WHERE datname = 'run'"); do
            kb=$(awk '/^RssAnon/ { print $2 }' "/proc/$pid/status" 2>/dev/null) || true
            ((kb < private)) || private=$kb
        done
    done
    wait "$job"
    check_end_state "${*: -1}"
    shared_mb=$(calc "$shared / 1024") private_mb=$(calc "$private / 1024")
}

section_scaling() {
    local rows small_core small_ours limit core_shared core_private
    begin_section scaling "random_keys with shared_buffers = 128MB, which only the smaller table fits in"
    rows=$(scaled "${workload_rows[random_keys]}")
    use_template random_keys "$rows"
    restart cpu shared_buffers=128MB

    use_template random_keys $((rows / 10))
    race "$(core_vacuum)" "$(our_vacuum)"
    record_pairs 'a tenth of the rows' ms core_ms our_ms
    small_core=$(median "${core_ms[@]}") small_ours=$(median "${our_ms[@]}")
    use_template random_keys "$rows"
    race "$(core_vacuum)" "$(our_vacuum)"
    record_pairs 'all rows' ms core_ms our_ms
    record 'ten times the rows' 'times as long' "$(calc "$(median "${core_ms[@]}") / $small_core")" \
        "$(calc "$(median "${our_ms[@]}") / $small_ours")" - ..12

    # As files, the segments can be measured from outside.
    restart cpu shared_buffers=128MB dynamic_shared_memory_type=mmap
    for limit in 512 1; do
        measure_memory "SET maintenance_work_mem = '${limit}MB'" "$(core_vacuum)"
        core_shared=$shared_mb core_private=$private_mb
        measure_memory "SET maintenance_work_mem = '${limit}MB'" "$(our_vacuum)"
        # One more for what any parallel operation shares.
        record "maintenance_work_mem = ${limit}MB" 'peak shared MB' "$core_shared" "$shared_mb" - "..$((limit + 1))"
        record "maintenance_work_mem = ${limit}MB" 'peak private MB, largest' "$core_private" "$private_mb" -
    done
}
