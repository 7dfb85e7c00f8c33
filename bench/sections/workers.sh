# shellcheck shell=bash
# What each worker adds, and what more cores could.

# Sets `share` to the part of the work that only one process did, in a run with one worker. Both were
# at work in a step for as long as the less busy one was. The rest counts as serial: planning,
# starting the worker, waiting for the last range, finishing.
measure_serial_share() {
    local statement
    statement=$(our_workers=1 our_vacuum ', verbose => true')
    clone
    quietly in_run run_psql --output "$scratch/share" --command "
        SELECT (elapsed_ms - together) / (elapsed_ms + together)
        FROM ($statement) report, LATERAL (
            SELECT coalesce(sum(least(step['participants'][0]['busy_ms']::float8,
                                      step['participants'][1]['busy_ms']::float8)), 0) AS together
            FROM jsonb_each(details['steps']) steps(name, step)
            WHERE jsonb_array_length(step['participants']) = 2) overlap
        WHERE parent IS NULL AND workers = 1"
    check_end_state "$(our_vacuum)"
    share=$(<"$scratch/share")
    [[ $share ]] || die "no worker started for $workload"
}

section_workers() {
    local name count serial cores projected
    begin_section workers "ratio is our serial time over this one; projections follow Amdahl's law, not a run"
    for name in "${workloads[@]}"; do
        use_workload "$name"
        learn_end_state
        for count in 0 1 2 3 4; do
            measure_repeatedly "$(our_workers=$count our_vacuum)"
            ((count > 0)) || serial=$ms
            record "$name, workers => $count" ms - "$ms" "$(calc "$serial / $ms")"
        done
        measure_serial_share
        record "$name" 'serial share, %' - "$(calc "100 * $share")" -
        for cores in 8 32; do
            projected=$(calc "$serial * ($share + (1 - $share) / $cores)")
            record "$name, $cores cores" 'projected ms' - "$projected" "$(calc "$serial / $projected")"
        done
    done
}
