# shellcheck shell=bash
# The bytes that a vacuum reads and writes, which are all that counts on a disk with a fixed rate.

# Takes a case and goals for the time, the index pages read, the data written and the WAL.
record_io() {
    record_pairs "$1" ms core_ms our_ms "${2:-}"
    record_pairs "$1" 'read, MB' core_read our_read
    record_pairs "$1" 'index pages read' core_index our_index "${3:-}"
    record_pairs "$1" 'data written, MB' core_written our_written "${4:-}"
    record_pairs "$1" 'WAL, MB' core_wal our_wal "${5:-}"
}

section_cold() {
    local rows goal=5..
    rows=$(scaled "${workload_rows[purge]}")
    begin_section cold "durable, and nothing in the system's cache either; ratio is core over ours"
    [[ $PG != 15 ]] || goal=8..
    use_template purge "$rows" by_tenant=on
    use_workload purge
    restart durable
    cold=yes race "$(core_vacuum)" "$(our_vacuum)"
    record_io purge "$goal" 10..
    use_template purge "$rows" by_tenant=on
    cold=yes race "$(core_vacuum)" "$(our_vacuum)"
    record_io 'purge, (tenant, at)' '' 2..
}

section_pressed() {
    begin_section pressed "durable, shared_buffers=512MB, max_wal_size=256MB; ratio is core over ours"
    use_workload random_keys
    restart durable shared_buffers=512MB max_wal_size=256MB min_wal_size=80MB
    race "$(core_vacuum)" "$(our_vacuum)"
    # At most 65% of core's.
    record_io random_keys 1.. '' 1.54.. 1.54..
}

# Core takes no part, so the report must show that the work was done.
section_tenfold() {
    local rows purged factor pair output times medians=()
    rows=$(scaled "${workload_rows[purge]}")
    purged=$((rows * 3 / 100))
    begin_section tenfold "as cold, with the same dead rows in a table ten times as large"
    use_template purge $((rows * 10)) "purged=$purged"
    use_workload purge
    restart durable
    for factor in 1 10; do
        ((factor == 1)) || use_template purge $((rows * 10)) "purged=$purged"
        times=()
        for ((pair = 0; pair < ${PAIRS:-3}; pair++)); do
            cold=yes clone
            output=$(in_run sql '\timing on' "SELECT sum(lp_dead_freed) FROM ($(our_vacuum)) report")
            expect 'stubs freed' "${output%%$'\n'*}" "$purged"
            times+=("$(sed -n 's/^Time: \([0-9.]*\) ms.*/\1/p' <<<"$output")")
        done
        medians+=("$(median "${times[@]}")")
        record "purge, $((rows * factor)) rows" ms - "${medians[-1]}" -
    done
    record purge 'time, large over small' - "$(calc "${medians[1]} / ${medians[0]}")" - ..1.5
}
