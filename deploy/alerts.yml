# Prometheus alert rules for KeelMQ. They expect a scrape job named keelmq for each cluster
# (keelmq-eu, keelmq-us, ...). The thresholds are starting points: see docs/monitoring.md.
groups:
  - name: keelmq
    rules:
      - alert: KeelMQDown
        expr: up{job=~"keelmq.*"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."
      - alert: KeelMQNoLeader
        expr: max by (job, broker) (keelmq_leader) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Broker group {{ $labels.broker }} has no leader: see keelmq cluster status."
      - alert: KeelMQNotReady
        expr: keelmq_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is not ready: its /readyz says why."
      - alert: KeelMQReplicaOutOfSync
        expr: keelmq_replica_in_sync == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Replica {{ $labels.replica }} of {{ $labels.broker }} is down or behind."
      - alert: KeelMQReplicaLagging
        expr: keelmq_replica_lag_bytes > 256 * 1024 * 1024
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Replica {{ $labels.replica }} of {{ $labels.broker }} lacks {{ $value | humanize1024 }}B."
      - alert: KeelMQFrequentElections
        expr: sum by (job, broker) (increase(keelmq_elections_total[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: "Broker group {{ $labels.broker }} keeps holding elections: check its network and loop lag."
      - alert: KeelMQDiskFull
        expr: keelmq_disk_full == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} refuses messages: its disk is full."
      - alert: KeelMQDiskFilling
        expr: predict_linear(keelmq_disk_free_bytes[1h], 4 * 3600) < keelmq_disk_min_free_bytes
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The disk of {{ $labels.instance }} will be full within 4 hours."
      - alert: KeelMQSlowFsync
        expr: histogram_quantile(0.99, rate(keelmq_fsync_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Flushes on {{ $labels.instance }} take {{ $value | humanizeDuration }}."
      - alert: KeelMQFsyncStuck
        expr: keelmq_fsync_running_seconds > 30
        labels: {severity: critical}
        annotations:
          summary: "The disk of {{ $labels.instance }} does not answer."
      - alert: KeelMQLogDamaged
        expr: keelmq_log_damaged_records > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The log of {{ $labels.instance }} is damaged: its own log says where."
      - alert: KeelMQLoopLag
        expr: histogram_quantile(0.99, rate(keelmq_loop_lag_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is short of CPU."
      - alert: KeelMQGroupFallingBehind
        expr: >-
          sum by (job, group, topic) (keelmq_group_outstanding_messages) > 10000
          and sum by (job, group, topic) (deriv(keelmq_group_outstanding_messages[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Group {{ $labels.group }} falls ever further behind on {{ $labels.topic }}."
      - alert: KeelMQGroupAbandoned
        expr: >-
          sum by (job, group) (keelmq_group_outstanding_messages) > 0
          and sum by (job, group) (keelmq_group_members) == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Group {{ $labels.group }} has messages to read, and no consumer."
      - alert: KeelMQDeadLetters
        expr: >-
          sum by (job, broker) (increase(keelmq_dead_letters_total[10m])) > 0
          unless sum by (job, broker) (keelmq_kept_dead_letters) == 0
        labels: {severity: warning}
        annotations:
          summary: "Broker group {{ $labels.broker }} has new dead letters: see keelmq dlq list."
      - alert: KeelMQDeadLettersExpiring
        expr: max by (job, topic) (keelmq_dead_letter_expiry_ratio) > 0.75
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Dead letters in {{ $labels.topic }} will soon expire: resend or dismiss them, or raise its retention."
      - alert: KeelMQUnreadMessagesExpiring
        expr: max by (job, group, topic) (keelmq_group_unread_expiry_ratio) > 0.75
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Messages in {{ $labels.topic }} will soon expire, unread by group {{ $labels.group }}."
      - alert: KeelMQArchiveLagging
        expr: keelmq_archive_lag_seconds > 900
        labels: {severity: warning}
        annotations:
          summary: "The log of {{ $labels.broker }} has waited {{ $value | humanizeDuration }} for the archive, and grows."
      - alert: KeelMQArchiveUnusable
        expr: keelmq_archive_problem == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot use the archive: see keelmq cluster status."
      - alert: KeelMQArchiveErrors
        expr: increase(keelmq_archive_errors_total{operation!="damage"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps failing to {{ $labels.operation }} in the archive: its log says why."
      - alert: KeelMQArchiveDamaged
        expr: increase(keelmq_archive_errors_total{operation="damage"}[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} met a damaged or missing object: run keelmq store verify."
      - alert: KeelMQArchiveDeletionsPaused
        expr: max by (job, broker) (keelmq_archive_deletions_paused) == 1
        for: 12h
        labels: {severity: warning}
        annotations:
          summary: "Broker group {{ $labels.broker }} deletes nothing from the archive: see its users/ folder."
      - alert: KeelMQTimersLate
        expr: keelmq_timers_overdue_seconds > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Delayed messages on {{ $labels.broker }} are {{ $value | humanizeDuration }} late."
      - alert: KeelMQTransactionsPilingUp
        expr: keelmq_open_transactions > 10000
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Transactions stay open on {{ $labels.broker }}: is a producer there to check them?"
      - alert: KeelMQConnectionsNearLimit
        expr: keelmq_connections / keelmq_connections_limit > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} will soon refuse clients: raise --max-connections."
      - alert: KeelMQAccessRefused
        expr: rate(keelmq_access_refusals_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing requests: its log says whose."
