# Alerts to start from. docs/monitoring.md explains the metrics.
groups:
  - name: flobject-runs
    rules:
      - alert: FlobjectRunFailed
        expr: flobject_run_exit_status != 0
        labels: {severity: warning}
        annotations:
          summary: "`flobject {{ $labels.command }}` ended with status {{ $value }}."
      - alert: FlobjectRunKilled
        expr: flobject_run_active == 1 and time() - flobject_run_report_timestamp_seconds > 300
        labels: {severity: warning}
        annotations:
          summary: "`flobject {{ $labels.command }}` stopped reporting before it ended. The same command resumes it."
      - alert: FlobjectRunOverdue
        expr: time() - flobject_run_last_success_timestamp_seconds > 36 * 3600
        labels: {severity: critical}
        annotations:
          summary: "`flobject {{ $labels.command }}` has not succeeded for {{ $value | humanizeDuration }}."
      - alert: FlobjectRunStalled
        expr: flobject_run_active == 1 and changes(flobject_run_commits_total[30m]) == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "`flobject {{ $labels.command }}` has committed nothing for half an hour."
      - alert: FlobjectInputsFail
        expr: flobject_run_inputs_failed > 0.1 * flobject_run_inputs_processed
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} inputs gave no frames. `flobject status` has the reasons."
      - alert: FlobjectWorkersAreLost
        expr: increase(flobject_run_workers_lost_total[15m]) > 10 + 0.2 * flobject_run_workers_ready
        labels: {severity: warning}
        annotations:
          summary: Many workers are lost, to preemption or for want of memory.
      - alert: FlobjectNodesAreRefused
        expr: flobject_run_nodes_refused_total > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} nodes failed a check, so they or their GPUs are left out. The run's log has the reasons."
      - alert: FlobjectWorkersIdle
        expr: flobject_run_workers_busy < 0.5 * flobject_run_workers_ready and flobject_run_active == 1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Most workers have been idle for half an hour.
  - name: flobject-server
    rules:
      - alert: FlobjectServerCannotReadStore
        expr: flobject_server_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot read its store. Its log has the reason."
      - alert: FlobjectServerRefusesRequests
        expr: >-
          sum by (job) (rate(flobject_server_requests_total{status=~"429|5..", route!="/api/ready"}[5m]))
          > 0.05 * sum by (job) (rate(flobject_server_requests_total{route!~"/api/(health|ready)|/metrics"}[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of requests fail or find their queue full.
