# Prometheus alerts on the metrics of vacuum_ext.collector.yml. An exporter with several targets
# has the server in the label target.
groups:
  - name: vacuum_ext
    rules:
      - alert: VacuumExtCritical
        expr: vacuum_ext_health_level == 2
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: 'The check {{ $labels.check_name }} is critical on {{ or $labels.target $labels.instance }} {{ $labels.datname }}'
          description: 'SELECT * FROM vacuum_ext.health() has the problem and its remedy.'
      # Autovacuum lets every database pass its forced age for a while.
      - alert: VacuumExtWarning
        expr: vacuum_ext_health_level == 1
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: 'The check {{ $labels.check_name }} warns on {{ or $labels.target $labels.instance }} {{ $labels.datname }}'
          description: 'SELECT * FROM vacuum_ext.health() has the problem and its remedy.'
      - alert: VacuumExtWraparound
        expr: vacuum_ext_time_left_seconds < 86400 and vacuum_ext_health_level > 0
        for: 15m
        labels:
          severity: critical
        annotations:
          summary: '{{ or $labels.target $labels.instance }} {{ $labels.datname }} refuses writes within a day'
          description: 'SELECT * FROM vacuum_ext.health() has the problem and its remedy.'
      - alert: VacuumExtNeverRan
        expr: vacuum_ext_jobs_recorded == 0
        for: 2d
        labels:
          severity: warning
        annotations:
          summary: 'Neither a job nor the launcher has ever worked on {{ or $labels.target $labels.instance }}'
          description: 'See whether the scheduler runs, as in cron.job_run_details.'
      - alert: VacuumExtWaiting
        expr: vacuum_ext_runs_waiting > 0
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: 'A run on {{ or $labels.target $labels.instance }} waits for a {{ $labels.waiting_for }}'
          description: 'waiting_for in vacuum_ext.progress names it.'
      # A server that has gone for good is forgotten after a week.
      - alert: VacuumExtUnwatched
        expr: >-
          group by (instance, target) (last_over_time(vacuum_ext_health_level{check_name="recording"}[1w]))
          unless on (instance, target) vacuum_ext_health_level
          or absent(last_over_time(vacuum_ext_health_level{check_name="recording"}[1w]))
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: 'Nothing comes from vacuum_ext.health() on {{ or $labels.target $labels.instance "any server" }}'
