# shellcheck shell=bash
# Throttled runs: whether workers keep to the limit, and what an application beside them feels.

# Autovacuum's default.
throttle='SET vacuum_cost_delay = 2; SET vacuum_cost_limit = 200'

measure_throttled() { measure_repeatedly "$1" "$throttle"; }

section_throttle() {
    local name core_serial core_ratio our_serial mode
    local -A goals=([shared]=0.9..1.05 [divided]=0.9..1.6)
    begin_section throttle "cost delay 2 ms, limit 200; below 1, workers exceed the limit"
    for name in equal_indexes unequal_indexes; do
        use_template "$name" "$(scaled 800000)"
        measure_throttled "$(core_workers=0 core_vacuum)"
        core_serial=$ms
        measure_throttled "$(core_workers=3 core_vacuum)"
        core_ratio=$(calc "$ms / $core_serial")
        measure_throttled "$(our_workers=0 our_vacuum)"
        our_serial=$ms
        record "$name, serial" ms "$core_serial" "$our_serial" -
        for mode in shared divided; do
            measure_throttled "$(our_workers=3 our_vacuum ", cost_mode => '$mode'")"
            record "$name, $mode" '3 workers over serial' "$core_ratio" "$(calc "$ms / $our_serial")" - "${goals[$mode]}"
        done
    done
}

# Runs pgbench at a steady rate while a statement runs. Sets `mean` and `p99`, in milliseconds.
latency_beside() {
    local job
    in_run sql "$throttle" "$1" >/dev/null &
    job=$!
    : >"$scratch/latencies"
    while kill -0 "$job" 2>/dev/null; do
        quietly pgbench --no-vacuum --client 2 --rate 500 --time 1 --log --log-prefix "$scratch/pgbench" application
        cut -d' ' -f3 "$scratch"/pgbench.* >>"$scratch/latencies"
        rm "$scratch"/pgbench.*
    done
    wait "$job"
    read -r mean p99 < <(sort -n "$scratch/latencies" |
        awk '{ v[NR] = $1; sum += $1 } END { print sum / NR / 1000, v[int(NR * 0.99)] / 1000 }')
}

section_latency() {
    local pair core_mean=() our_mean=() core_p99=() our_p99=()
    begin_section latency "pgbench at 500 a second beside a throttled, durable vacuum; ratio is core over ours"
    use_template three_indexes "$(scaled 500000)"
    learn_end_state
    sql 'SET client_min_messages = warning' 'DROP DATABASE IF EXISTS application' 'CREATE DATABASE application'
    quietly pgbench --initialize --scale 10 application
    restart durable

    clone
    latency_beside 'SELECT pg_sleep(2.5)'
    record 'no vacuum' 'mean ms' - "$mean" -
    record 'no vacuum' '99th percentile, ms' - "$p99" -
    for ((pair = 0; pair < ${PAIRS:-3}; pair++)); do
        clone
        latency_beside "$(core_vacuum)"
        core_mean+=("$mean") core_p99+=("$p99")
        clone
        latency_beside "$(our_vacuum)"
        our_mean+=("$mean") our_p99+=("$p99")
        check_end_state "$(our_vacuum)"
    done
    record_pairs 'beside a vacuum' 'mean ms' core_mean our_mean 1..
    record_pairs 'beside a vacuum' '99th percentile, ms' core_p99 our_p99 1..
}
