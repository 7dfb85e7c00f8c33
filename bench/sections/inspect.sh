# shellcheck shell=bash
# The functions that only look.

# Prints a statement's median time over several calls in one session.
median_time() {
    local times
    times=$(times_of "$1" "$1" "$1" "$1" "$1" "$1" "$1")
    # shellcheck disable=SC2086 # A word for each time.
    median $times
}

section_inspect() {
    local rows core ours small
    begin_section inspect "ratio is pg_visibility_map_summary over vm_summary"
    use_workload sparse
    clone
    core=$(median_time "SELECT * FROM pg_visibility_map_summary('t')")
    ours=$(median_time "SELECT * FROM vacuum_ext.vm_summary('t')")
    [[ $(in_run sql "SELECT (ours.all_visible, ours.all_frozen) = (core.all_visible, core.all_frozen)
        FROM vacuum_ext.vm_summary('t') ours, pg_visibility_map_summary('t') core") == t ]] ||
        die "vm_summary disagrees with pg_visibility_map_summary"
    record vm_summary ms "$core" "$ours" "$(calc "$core / $ours")" 1..

    rows=$(scaled "${workload_rows[random_keys]}")
    use_template random_keys $((rows / 10))
    clone
    small=$(median_time "SELECT * FROM vacuum_ext.pressure('t')")
    record 'pressure, a tenth of the rows' ms - "$small" -
    use_template random_keys "$rows"
    clone
    ours=$(median_time "SELECT * FROM vacuum_ext.pressure('t')")
    record 'pressure, all rows' ms - "$ours" -
    record 'pressure, ten times the rows' 'times as long' - "$(calc "$ours / $small")" - ..1.5
}
