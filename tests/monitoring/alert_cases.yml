# For `promtool test rules`.
rule_files: [../../deploy/alerts.yml]
tests:
  - name: only the group in which no replica leads, and only after a minute
    interval: 1m
    input_series:
      - {series: 'keelmq_leader{job="keelmq", broker="a", broker_id="0"}', values: 1 1 0x5}
      - {series: 'keelmq_leader{job="keelmq", broker="a", broker_id="1"}', values: 0x7}
      - {series: 'keelmq_leader{job="keelmq", broker="b", broker_id="0"}', values: 1 1 0x5}
      - {series: 'keelmq_leader{job="keelmq", broker="b", broker_id="1"}', values: 0 0 1x5}
    alert_rule_test:
      - {eval_time: 2m, alertname: KeelMQNoLeader}
      - eval_time: 4m
        alertname: KeelMQNoLeader
        exp_alerts:
          - exp_labels: {job: keelmq, broker: a, severity: critical}
            exp_annotations: {summary: "Broker group a has no leader: see keelmq cluster status."}

  - name: lag that grows, summed over broker groups, but not lag that shrinks
    interval: 1m
    input_series:
      - series: 'keelmq_group_outstanding_messages{job="keelmq", broker="a", group="slow", topic="t"}'
        values: 6000+10x30
      - series: 'keelmq_group_outstanding_messages{job="keelmq", broker="b", group="slow", topic="t"}'
        values: 6000+10x30
      - series: 'keelmq_group_outstanding_messages{job="keelmq", broker="a", group="fast", topic="t"}'
        values: 90000-100x30
    alert_rule_test:
      - eval_time: 20m
        alertname: KeelMQGroupFallingBehind
        exp_alerts:
          - exp_labels: {job: keelmq, group: slow, topic: t, severity: warning}
            exp_annotations: {summary: Group slow falls ever further behind on t.}

  - name: a first dead letter, and a disk that fills
    interval: 1m
    input_series:
      - {series: 'keelmq_dead_letters_total{job="keelmq", broker="a"}', values: 0x4 1x40}
      - {series: 'keelmq_kept_dead_letters{job="keelmq", broker="a"}', values: 0x4 1x40}
      - {series: 'keelmq_dead_letters_total{job="keelmq", broker="dismissed"}', values: 0x4 1x40}
      - {series: 'keelmq_kept_dead_letters{job="keelmq", broker="dismissed"}', values: 0x44}
      - {series: 'keelmq_disk_free_bytes{instance="x"}', values: 1000-5x60}
      - {series: 'keelmq_disk_min_free_bytes{instance="x"}', values: 100x60}
      - {series: 'keelmq_disk_free_bytes{instance="y"}', values: 1000-1x60}
      - {series: 'keelmq_disk_min_free_bytes{instance="y"}', values: 100x60}
    alert_rule_test:
      - eval_time: 6m
        alertname: KeelMQDeadLetters
        exp_alerts:
          - exp_labels: {job: keelmq, broker: a, severity: warning}
            exp_annotations: {summary: "Broker group a has new dead letters: see keelmq dlq list."}
      - {eval_time: 30m, alertname: KeelMQDeadLetters}
      - eval_time: 40m
        alertname: KeelMQDiskFilling
        exp_alerts:
          - exp_labels: {instance: x, severity: warning}
            exp_annotations: {summary: The disk of x will be full within 4 hours.}

  - name: an archive that stays away, but not one that failed once
    interval: 1m
    input_series:
      - {series: 'keelmq_archive_lag_seconds{broker="a"}', values: 0+60x30}
      - {series: 'keelmq_archive_lag_seconds{broker="b"}', values: 0 60 0x28}
      - {series: 'keelmq_archive_problem{instance="x"}', values: 1x30}
      - {series: 'keelmq_archive_problem{instance="y"}', values: 0x18 1x1 0x10}
      - {series: 'keelmq_archive_errors_total{instance="x", operation="write"}', values: 0+60x30}
      - {series: 'keelmq_archive_errors_total{instance="y", operation="write"}', values: 0x16 3x14}
    alert_rule_test:
      - {eval_time: 14m, alertname: KeelMQArchiveLagging}
      - eval_time: 20m
        alertname: KeelMQArchiveLagging
        exp_alerts:
          - exp_labels: {broker: a, severity: warning}
            exp_annotations: {summary: "The log of a has waited 20m 0s for the archive, and grows."}
      - eval_time: 20m
        alertname: KeelMQArchiveUnusable
        exp_alerts:
          - exp_labels: {instance: x, severity: critical}
            exp_annotations: {summary: "x cannot use the archive: see keelmq cluster status."}
      - eval_time: 20m
        alertname: KeelMQArchiveErrors
        exp_alerts:
          - exp_labels: {instance: x, operation: write, severity: warning}
            exp_annotations: {summary: "x keeps failing to write in the archive: its log says why."}
      - {eval_time: 20m, alertname: KeelMQArchiveDamaged}

  - name: a first damaged object, and a pause that outlasts a backup
    interval: 1m
    input_series:
      - {series: 'keelmq_archive_errors_total{instance="x", operation="damage"}', values: 0x4 1x10}
      - {series: 'keelmq_archive_deletions_paused{job="keelmq", broker="a"}', values: 1x800}
      - {series: 'keelmq_archive_deletions_paused{job="keelmq", broker="b"}', values: 0x600 1x200}
    alert_rule_test:
      - eval_time: 6m
        alertname: KeelMQArchiveDamaged
        exp_alerts:
          - exp_labels: {instance: x, operation: damage, severity: critical}
            exp_annotations: {summary: "x met a damaged or missing object: run keelmq store verify."}
      - eval_time: 13h
        alertname: KeelMQArchiveDeletionsPaused
        exp_alerts:
          - exp_labels: {job: keelmq, broker: a, severity: warning}
            exp_annotations:
              summary: "Broker group a deletes nothing from the archive: see its users/ folder."

  - name: messages near their end on any broker group, but not young ones
    interval: 1m
    input_series:
      - series: 'keelmq_group_unread_expiry_ratio{job="keelmq", broker="a", group="slow", topic="t"}'
        values: 0.7+0.01x20
      - series: 'keelmq_group_unread_expiry_ratio{job="keelmq", broker="b", group="slow", topic="t"}'
        values: 0x20
      - series: 'keelmq_group_unread_expiry_ratio{job="keelmq", broker="a", group="fast", topic="t"}'
        values: 0.1x20
      - {series: 'keelmq_dead_letter_expiry_ratio{job="keelmq", topic="old.dlq"}', values: 0.8x20}
      - {series: 'keelmq_dead_letter_expiry_ratio{job="keelmq", topic="new.dlq"}', values: 0.2x20}
    alert_rule_test:
      - {eval_time: 4m, alertname: KeelMQUnreadMessagesExpiring}
      - eval_time: 10m
        alertname: KeelMQUnreadMessagesExpiring
        exp_alerts:
          - exp_labels: {job: keelmq, group: slow, topic: t, severity: critical}
            exp_annotations: {summary: "Messages in t will soon expire, unread by group slow."}
      - eval_time: 10m
        alertname: KeelMQDeadLettersExpiring
        exp_alerts:
          - exp_labels: {job: keelmq, topic: old.dlq, severity: warning}
            exp_annotations:
              summary: "Dead letters in old.dlq will soon expire: resend or dismiss them, or raise its retention."
