# For `promtool test rules`: one exporter with two servers, of which the second goes silent.
rule_files: [../../monitoring/vacuum_ext.rules.yml]
tests:
  - interval: 1m
    input_series:
      - series: vacuum_ext_health_level{instance="exporter", target="one", check_name="recording", datname="postgres"}
        values: 0x200
      - series: vacuum_ext_health_level{instance="exporter", target="two", check_name="recording", datname="postgres"}
        values: 0x30 _x100 0x70
      - series: vacuum_ext_health_level{instance="exporter", target="one", check_name="xid_age", datname="shop"}
        values: 0x20 1x100 2x20 0x60
      - series: vacuum_ext_time_left_seconds{instance="exporter", target="one", check_name="xid_age", datname="shop"}
        values: 80000x10 900000x89 80000x100
    alert_rule_test:
      - { eval_time: 30m, alertname: VacuumExtUnwatched }
      - eval_time: 60m
        alertname: VacuumExtUnwatched
        exp_alerts:
          - exp_labels: { severity: warning, instance: exporter, target: two }
            exp_annotations: { summary: Nothing comes from vacuum_ext.health() on two }
      - { eval_time: 140m, alertname: VacuumExtUnwatched }
      - { eval_time: 60m, alertname: VacuumExtWarning }
      - eval_time: 90m
        alertname: VacuumExtWarning
        exp_alerts:
          - exp_labels: { severity: warning, instance: exporter, target: one, check_name: xid_age, datname: shop }
            exp_annotations:
              summary: The check xid_age warns on one shop
              description: &look SELECT * FROM vacuum_ext.health() has the problem and its remedy.
      - { eval_time: 90m, alertname: VacuumExtWraparound }
      - eval_time: 130m
        alertname: VacuumExtWraparound
        exp_alerts:
          - exp_labels: &critical { severity: critical, instance: exporter, target: one, check_name: xid_age, datname: shop }
            exp_annotations: { summary: one shop refuses writes within a day, description: *look }
      - eval_time: 130m
        alertname: VacuumExtCritical
        exp_alerts:
          - exp_labels: *critical
            exp_annotations: { summary: The check xid_age is critical on one shop, description: *look }
      - { eval_time: 160m, alertname: VacuumExtCritical }
      - { eval_time: 160m, alertname: VacuumExtWraparound }
  # No server has ever answered.
  - interval: 1m
    alert_rule_test:
      - eval_time: 20m
        alertname: VacuumExtUnwatched
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: Nothing comes from vacuum_ext.health() on any server }
