# shellcheck shell=bash
# What preview says of the README's job, and what that then costs.

# A database with the same OID each time, so that its table's history applies.
previewed_copy() {
    sql 'SET client_min_messages = warning' 'DROP DATABASE IF EXISTS run' \
        "CREATE DATABASE run TEMPLATE $template STRATEGY file_copy OID 4000000000"
    sync --file-system "$cluster"
}

# Takes a case, the job's arguments, and a goal.
record_forecast() {
    local said did
    previewed_copy
    read -ra said < <(sql "SELECT concat_ws(' ', sum(wal_bytes) / 2 ^ 20, extract(epoch FROM sum(duration)) * 1000,
        string_agg(relation, ',')) FROM vacuum_ext.preview($2)")
    sql "CALL vacuum_ext.maintain($2)"
    read -ra did < <(sql "SELECT concat_ws(' ', wal_bytes / 2 ^ 20, extract(epoch FROM finished_at - started_at) * 1000,
            (SELECT string_agg(relation, ',' ORDER BY h.started_at) FROM vacuum_ext.history h WHERE h.run_id = j.run_id))
        FROM vacuum_ext.job_history j ORDER BY run_id DESC LIMIT 1")
    expect "the tables of $1" "${said[2]}" "${did[2]}"
    record "$1" 'WAL, MB' "${said[0]}" "${did[0]}" "$(calc "${said[0]} / ${did[0]}")" "$3"
    record "$1" ms "${said[1]}" "${did[1]}" "$(calc "${said[1]} / ${did[1]}")" "$3"
}

section_preview() {
    local name arguments
    arguments="databases => '{run}', tables => '{t}', time_budget => '2 hours', cost_delay_ms => 2, cost_limit => 1000"
    begin_section preview "\"core\" is the preview, and \"ours\" the job; the tables have a quarter of their rows"
    for name in "${workloads[@]}"; do use_template "$name" "$(scaled $((${workload_rows[$name]} / 4)))"; done
    restart durable
    sql 'CREATE EXTENSION vacuum_ext'
    for name in "${workloads[@]}"; do
        use_template "$name" "$(scaled $((${workload_rows[$name]} / 4)))"
        quietly sql 'SELECT vacuum_ext.reset_history()'
        record_forecast "$name" "$arguments, max_wal_rate => '32MB'" 0.5..2
        record_forecast "$name, with a history" "$arguments, max_wal_rate => '32MB'" 0.7..1.3
        record_forecast "$name, no max_wal_rate" "$arguments" 0.7..1.3
    done
    sql 'DROP EXTENSION vacuum_ext'
}
