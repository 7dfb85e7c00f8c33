# shellcheck shell=bash
# The job that the README recommends, read from there, beside VACUUM at the same cost limit.

readme_job() {
    tr '\n' ' ' <"$repo/README.md" | grep -oP "cron\.schedule\([^$]*\\$\\$\KCALL vacuum_ext\.maintain.*?(?=\\$\\$)"
}

# The job visits every database that it may connect to, and must leave the templates as they are.
let_into_templates() {
    run_psql <<<"SELECT format('ALTER DATABASE %I ALLOW_CONNECTIONS $1', datname) FROM pg_database
        WHERE datname NOT IN ('postgres', 'template0', 'template1', 'run') \gexec"
}

# Takes a case, a call of maintain, and a goal for the time.
race_job() {
    local pair delay limit
    delay=$(grep -oP 'cost_delay_ms => \K\d+' <<<"$2") limit=$(grep -oP 'cost_limit => \K\d+' <<<"$2")
    core_ms=() core_wal=() core_written=() our_ms=() our_wal=() our_written=()
    for ((pair = 0; pair < ${PAIRS:-3}; pair++)); do
        measure 'VACUUM t' "SET vacuum_cost_delay = $delay" "SET vacuum_cost_limit = $limit"
        core_ms+=("$ms") core_wal+=("$wal_mb") core_written+=("$written_mb")
        # As the README has it, the extension is only in the database that starts the job.
        measure "$2" 'DROP EXTENSION vacuum_ext' '\connect postgres'
        our_ms+=("$ms") our_wal+=("$wal_mb") our_written+=("$written_mb")
    done
    record_pairs "$1" ms core_ms our_ms "${3:-}"
    record_pairs "$1" 'data written, MB' core_written our_written 1.54..
    record_pairs "$1" 'WAL, MB' core_wal our_wal 1.54..
}

section_nightly() {
    local job
    job=$(readme_job)
    begin_section nightly "pressed, with autovacuum on, at the job's cost limit; ratio is core over ours"
    use_workload random_keys
    restart durable shared_buffers=512MB max_wal_size=256MB min_wal_size=80MB autovacuum=on
    let_into_templates false
    sql 'CREATE EXTENSION vacuum_ext'
    race_job 'as in the README' "$job"
    race_job 'without max_wal_rate' "$(sed -E "s/ max_wal_rate => '[^']*',//" <<<"$job")" 1.54..
    sql 'DROP EXTENSION vacuum_ext'
    let_into_templates true
}
