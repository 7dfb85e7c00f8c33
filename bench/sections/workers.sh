# shellcheck shell=bash
# What each worker adds.

section_workers() {
    local name count serial
    begin_section workers "ratio is our serial time over this one"
    for name in "${workloads[@]}"; do
        use_workload "$name"
        learn_end_state
        for count in 0 1 3; do
            measure_repeatedly "$(our_workers=$count our_vacuum)"
            if ((count == 0)); then
                serial=$ms
            else
                record "$name, workers => $count" ms "$serial" "$ms" "$(calc "$serial / $ms")"
            fi
        done
    done
}
