# shellcheck shell=bash
# Throttled runs: whether workers keep to the limit.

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
