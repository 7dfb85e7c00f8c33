# For sql_exporter. Connect to the database of the job or the launcher, as a member of pg_monitor.
collector_name: vacuum_ext

metrics:
  - metric_name: vacuum_ext_health_level
    type: gauge
    help: 'The worst severity of a check in a database: 0 is ok, 1 warning and 2 critical.'
    key_labels: [check_name, datname]
    values: [level]
    query_ref: health
  - metric_name: vacuum_ext_health_value
    type: gauge
    help: 'What the check measures: an age, a percentage, bytes of dead rows, seconds, or a count of problems.'
    key_labels: [check_name, datname]
    values: [value]
    query_ref: health
  - metric_name: vacuum_ext_time_left_seconds
    type: gauge
    help: 'Until the server refuses writes, at the recent rate of IDs. It is NaN for other checks, and with no rate.'
    key_labels: [check_name, datname]
    values: [time_left]
    query_ref: health
  - metric_name: vacuum_ext_jobs_recorded
    type: gauge
    help: 'The calls of maintain and the hours of the launcher that job_history has.'
    values: [jobs]
    query: |
      SELECT count(*) AS jobs FROM vacuum_ext.job_history
  - metric_name: vacuum_ext_last_job_tables
    type: gauge
    help: 'The tables of the last job that has ended.'
    value_label: state
    values: [tables_due, tables_done, tables_left]
    query_ref: last_job
  - metric_name: vacuum_ext_last_job_seconds
    type: gauge
    help: 'How long the last job took.'
    values: [seconds]
    query_ref: last_job
  - metric_name: vacuum_ext_last_job_wal_bytes
    type: gauge
    help: 'The WAL that it wrote.'
    values: [wal_bytes]
    query_ref: last_job
  - metric_name: vacuum_ext_day_work
    type: gauge
    help: 'What the jobs and the launcher have done in the last 24 hours, as far as job_history has it.'
    value_label: measure
    values: [tables_done, analyzed, pages_read, pages_dirtied, wal_bytes, delay_seconds]
    query: |
      SELECT coalesce(sum(tables_done), 0) AS tables_done, coalesce(sum(analyzed), 0) AS analyzed,
             coalesce(sum(pages_read), 0) AS pages_read, coalesce(sum(pages_dirtied), 0) AS pages_dirtied,
             coalesce(sum(wal_bytes), 0) AS wal_bytes, coalesce(sum(delay_ms), 0) / 1000 AS delay_seconds
      FROM vacuum_ext.job_history WHERE finished_at > now() - interval '24 hours'
  - metric_name: vacuum_ext_launcher_cost_limit
    type: gauge
    help: 'The cost limit at which the launcher works now. It is 0 if that is not running.'
    values: [cost_limit]
    query_ref: launcher
  - metric_name: vacuum_ext_launcher_tables
    type: gauge
    help: 'The tables that wait for the launcher, and those that it is at.'
    value_label: state
    values: [due, running]
    query_ref: launcher
  - metric_name: vacuum_ext_runs_waiting
    type: gauge
    help: 'The runs that are waiting now, by what for.'
    value_label: waiting_for
    values: [lock, standby]
    query: |
      SELECT count(*) FILTER (WHERE waiting_for LIKE 'a lock%') AS lock,
             count(*) FILTER (WHERE waiting_for LIKE 'standby%') AS standby
      FROM vacuum_ext.progress WHERE engine = 'vacuum_ext'

queries:
  # A subject is no label, since it changes with every job and every transaction.
  - query_name: health
    query: |
      SELECT check_name,
             CASE WHEN check_name = 'horizon' THEN '' ELSE coalesce(database, '') END AS datname,
             max(array_position('{ok,warning,critical}', severity)) - 1 AS level,
             coalesce(max(value), 'NaN') AS value,
             coalesce(extract(epoch FROM min(time_left))::float8, 'NaN') AS time_left
      FROM vacuum_ext.health() GROUP BY 1, 2
  - query_name: last_job
    query: |
      SELECT tables_due, tables_done, tables_left, wal_bytes,
             extract(epoch FROM finished_at - started_at)::float8 AS seconds
      FROM vacuum_ext.job_history WHERE finished_at IS NOT NULL AND name IS DISTINCT FROM 'launcher'
      ORDER BY run_id DESC LIMIT 1
  - query_name: launcher
    query: |
      SELECT coalesce(current_cost_limit, 0) AS cost_limit, coalesce(tables_due, 0) AS due,
             coalesce(tables_running, 0) AS running
      FROM vacuum_ext.launcher
