# For `promtool test rules`. Time starts at 0.
rule_files: [../../deploy/prometheus/alerts.yaml]
tests:
  - name: a run that works and succeeds raises nothing
    interval: 1m
    input_series:
      - {series: 'flobject_run_active{command="run"}', values: 1x120 0x60}
      - {series: 'flobject_run_report_timestamp_seconds{command="run"}', values: 0+60x120 7200x60}
      - {series: 'flobject_run_commits_total{command="run"}', values: 0+1x120 120x60}
      - {series: 'flobject_run_workers_ready{command="run"}', values: 100x180}
      - {series: 'flobject_run_workers_busy{command="run"}', values: 90x120 0x60}
      - {series: 'flobject_run_exit_status{command="run"}', values: _x121 0x60}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[3h])', eval_time: 3h, exp_samples: []}
  - name: a killed run leaves its last report behind
    interval: 1m
    input_series:
      - {series: 'flobject_run_active{command="run"}', values: 1x20}
      - {series: 'flobject_run_report_timestamp_seconds{command="run"}', values: 0+60x5 300x15}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{alertname="FlobjectRunKilled"}', value: 1}]
  - name: a run that reports but commits nothing has stalled
    interval: 1m
    input_series:
      - {series: 'flobject_run_active{command="run"}', values: 1x40}
      - {series: 'flobject_run_report_timestamp_seconds{command="run"}', values: 0+60x40}
      - {series: 'flobject_run_commits_total{command="run"}', values: 7x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 35m
        exp_samples: [{labels: '{alertname="FlobjectRunStalled"}', value: 1}]
  - name: probes do not hide a server that refuses its users
    interval: 1m
    input_series:
      - {series: 'flobject_server_requests_total{job="a", route="/api/health", status="200"}', values: 0+1000x20}
      - {series: 'flobject_server_requests_total{job="a", route="/api/search", status="429"}', values: 0+5x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{alertname="FlobjectServerRefusesRequests"}', value: 1}]
