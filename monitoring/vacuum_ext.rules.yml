# Prometheus alerts on the metrics of vacuum_ext.collector.yml.
groups:
  - name: vacuum_ext
    rules:
      - alert: VacuumExtCritical
        expr: vacuum_ext_health_level == 2
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: 'The check {{ $labels.check_name }} is critical on {{ $labels.instance }} {{ $labels.datname }}'
          description: 'SELECT * FROM vacuum_ext.health() has the problem and its remedy.'
      # Autovacuum lets every database pass its forced age for a while.
      - alert: VacuumExtWarning
        expr: vacuum_ext_health_level == 1
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: 'The check {{ $labels.check_name }} warns on {{ $labels.instance }} {{ $labels.datname }}'
          description: 'SELECT * FROM vacuum_ext.health() has the problem and its remedy.'
      - alert: VacuumExtNeverRan
        expr: vacuum_ext_jobs_recorded == 0
        for: 2d
        labels:
          severity: warning
        annotations:
          summary: 'No maintain job has ever begun on {{ $labels.instance }}'
          description: 'See whether the scheduler runs, as in cron.job_run_details.'
      - alert: VacuumExtWaiting
        expr: vacuum_ext_runs_waiting > 0
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: 'A run on {{ $labels.instance }} waits for a {{ $labels.waiting_for }}'
          description: 'waiting_for in vacuum_ext.progress names it.'
      - alert: VacuumExtUnwatched
        expr: absent(vacuum_ext_health_level)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: 'No exporter delivers vacuum_ext.health()'
