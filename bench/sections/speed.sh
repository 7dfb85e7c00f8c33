# shellcheck shell=bash
# Core's time over ours on the main workloads.

all_workloads=(purge sparse random_keys three_indexes freeze mixed documents)
declare -A workload_rows=([purge]=10000000 [sparse]=10000000 [random_keys]=8000000
    [three_indexes]=3000000 [freeze]=8000000 [mixed]=4000000 [documents]=500000)

# The least ratio that we aim for: on 15, on 18 as shipped, and on 18 with no ring.
declare -A speed_goals=([purge]='8 5 5' [sparse]='6 4 4' [random_keys]='4.5 2.6 2'
    [three_indexes]='2.5 2.2 1.8' [freeze]='2.2 1.8 2' [mixed]='3 2 1.6' [documents]='2 2 2')

use_workload() { use_template "$1" "$(scaled "${workload_rows[$1]}")"; }

section_cpu() {
    local name goals shipped no_ring
    begin_section cpu "fsync and full-page writes off; ratio is core over ours"
    for name in "${workloads[@]}"; do
        use_workload "$name"
        read -ra goals <<<"${speed_goals[$name]}"
        case $PG in
        15) shipped=${goals[0]}.. ;;
        18) shipped=${goals[1]}.. no_ring=${goals[2]}.. ;;
        esac
        if [[ ${RING:-} != none ]]; then
            race "$(core_vacuum)" "$(our_vacuum)"
            record_pairs "$name" ms core_ms our_ms "${shipped:-}"
        fi
        if [[ ${RING:-} != shipped && $PG != 15 ]]; then
            race "$(core_vacuum ', BUFFER_USAGE_LIMIT 0')" "$(our_vacuum ", buffer_usage_limit => '0'")"
            record_pairs "$name, no ring" ms core_ms our_ms "${no_ring:-}"
        fi
    done
}

section_durable() {
    local name wal_goal
    begin_section durable "fsync and full-page writes on; ratio is core over ours"
    for name in "${workloads[@]}"; do use_workload "$name"; done
    restart durable
    for name in "${workloads[@]}"; do
        use_workload "$name"
        race "$(core_vacuum)" "$(our_vacuum)"
        record_pairs "$name" ms core_ms our_ms 1..
        record_pairs "$name" 'read, MB' core_read our_read
        record_pairs "$name" 'data written, MB' core_written our_written
        # 15% less WAL.
        wal_goal=
        [[ $name != three_indexes && $name != random_keys ]] || wal_goal=1.18..
        record_pairs "$name" 'WAL, MB' core_wal our_wal "$wal_goal"
    done
}
