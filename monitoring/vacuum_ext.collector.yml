# For sql_exporter. Connect to the database in which the job runs, as a member of pg_monitor.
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
    help: 'What the check measures: an age, a percentage, the seconds since a job began, or a count of problems.'
    key_labels: [check_name, datname]
    values: [value]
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
    help: 'The WAL that its vacuums wrote.'
    values: [wal_bytes]
    query_ref: last_job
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
             array_position('{ok,warning,critical}', severity) - 1 AS level,
             coalesce(value, 'NaN') AS value
      FROM vacuum_ext.health()
  - query_name: last_job
    query: |
      SELECT tables_due, tables_done, tables_left, wal_bytes,
             extract(epoch FROM finished_at - started_at)::float8 AS seconds
      FROM vacuum_ext.job_history WHERE finished_at IS NOT NULL AND name IS DISTINCT FROM 'launcher'
      ORDER BY run_id DESC LIMIT 1
