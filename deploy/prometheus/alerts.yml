# Alerts for pgonce. docs/monitoring.md gives each one's cause.
#
# Scrape the relays of one outbox, or of one set of outboxes, as one job. Standbys report
# the same gauges as the active relay, so every rule aggregates by job. Relays of many
# outboxes add the labels database and schema, which are otherwise absent.
#
# Each problem in the verdict of `relay status` has an alert here, with the same
# threshold. In a command, reReplaceAll quotes a consumer's name for the shell.
groups:
  - name: pgonce
    rules:
      - alert: PgonceOutboxStalled
        expr: max by (job, database, schema) (pgonce_outbox_oldest_age_seconds) > 60
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: An event of {{ $labels.job }} has been due for over a minute.
          command: relay status

      - alert: PgonceConsumerStalled
        expr: >-
          max by (job, database, schema, consumer) (pgonce_inbox_lag_age_seconds) > 300
          or max by (job, database, schema, consumer) (pgonce_status_problems{kind="consumer_stalled"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.consumer }} is over five minutes behind."
          command: relay status

      - alert: PgonceConsumerDown
        expr: max by (job, database, schema, consumer) (pgonce_status_problems{kind="consumer_down"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.consumer }} takes no messages, though some are waiting."
          command: relay status

      # A message under RetryAfter is acknowledged and never parked, so no other rule sees it.
      - alert: PgonceRetryingTooLong
        expr: max by (job, database, schema, consumer) (pgonce_inbox_oldest_retrying_seconds) > 300
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A message of {{ $labels.consumer }} has been failing for over five minutes.
          command: relay parked groups --consumer {{ $labels.consumer | reReplaceAll `[^\w./:-]` `\$0` }}{{ with $labels.schema }} --schema {{ . }} --database {{ $labels.database | reReplaceAll `[^\w./:-]` `\$0` }}{{ end }}

      - alert: PgonceLimitReached
        expr: max by (job, database, schema, consumer) (pgonce_status_problems{kind="limit"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.consumer }} has reached a limit on failures, so a partition waits."
          command: relay status

      - alert: PgonceRecurringStopped
        expr: max by (job, database, schema) (pgonce_status_problems{kind=~"ticks_overdue|recurring_invalid"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A recurring event does not tick.
          command: relay scheduled recurring{{ with $labels.schema }} --schema {{ . }} --database {{ $labels.database | reReplaceAll `[^\w./:-]` `\$0` }}{{ end }}

      - alert: PgonceReprocessUnfinished
        expr: max by (job, database, schema, consumer) (pgonce_status_problems{kind="reprocess_unfinished"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: An unfinished reprocess holds keys of {{ $labels.consumer }}.
          command: relay status

      - alert: PgonceSagaStuck
        expr: max by (job, database, schema, consumer, saga) (pgonce_saga_stuck) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value }} sagas of {{ $labels.saga }} are stuck.'
          command: relay sagas list --stuck{{ with $labels.schema }} --schema {{ . }} --database {{ $labels.database | reReplaceAll `[^\w./:-]` `\$0` }}{{ end }}

      - alert: PgonceBreakerOpen
        expr: max by (job, database, schema, consumer) (pgonce_inbox_open_breakers) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.consumer }} keeps messages waiting behind an open breaker."
          command: relay status

      - alert: PgonceTopicUnread
        expr: max by (job, database, schema) (pgonce_status_problems{kind="topic_unread"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The relay excludes a topic that no consumer reads from the outbox.
          command: relay status

      - alert: PgonceConsumerPaused
        expr: max by (job, database, schema, consumer) (pgonce_status_problems{kind="paused"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.consumer }} is still paused."
          command: relay status

      # Every relay must see it: one standby that is cut off from Kafka stops nothing.
      - alert: PgonceCannotPublish
        expr: min by (job, database, schema, kind) (pgonce_status_problems{kind=~"broker|cannot_publish|relay_frozen"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Some or all events of {{ $labels.job }} cannot be published.
          command: relay status

      # An unknown lag has no gauge, so PgonceConsumerStalled cannot fire for it.
      - alert: PgonceLagUnreadable
        expr: max by (job, database, schema, consumer) (pgonce_inbox_lag_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No relay can read the lag of {{ $labels.consumer }}, so a stall would go unnoticed.
          command: relay status

      # These three are facts on record, not passing states, so they fire at once.
      # They end when an operator runs relay anomalies clear.
      - alert: PgonceRecordsSkipped
        expr: max by (job, database, schema, consumer, topic) (pgonce_inbox_skipped) > 0
        labels: {severity: critical}
        annotations:
          summary: Records of {{ $labels.topic }} left the broker before {{ $labels.consumer }} had read them.
          command: relay anomalies list skipped --consumer {{ $labels.consumer | reReplaceAll `[^\w./:-]` `\$0` }}{{ with $labels.schema }} --schema {{ . }} --database {{ $labels.database | reReplaceAll `[^\w./:-]` `\$0` }}{{ end }}

      - alert: PgonceBizIDReused
        expr: max by (job, database, schema, consumer, topic) (pgonce_inbox_mismatches) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.consumer }} got different payloads under one biz ID{{ with $labels.topic }} on {{ . }}{{ end }}."
          command: relay anomalies list mismatch --consumer {{ $labels.consumer | reReplaceAll `[^\w./:-]` `\$0` }}{{ with $labels.schema }} --schema {{ . }} --database {{ $labels.database | reReplaceAll `[^\w./:-]` `\$0` }}{{ end }}

      - alert: PgonceOutboxRewound
        expr: max by (job, database, schema) (pgonce_outbox_rewinds) > 0
        labels: {severity: critical}
        annotations:
          summary: The database of {{ $labels.job }} went back, and may lack events that were published.
          command: relay anomalies list rewind{{ with $labels.schema }} --schema {{ . }} --database {{ $labels.database | reReplaceAll `[^\w./:-]` `\$0` }}{{ end }}

      - alert: PgonceOutboxParked
        expr: max by (job, database, schema) (pgonce_outbox_parked) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The outbox of {{ $labels.job }} has {{ $value }} parked.
          command: relay parked list{{ with $labels.schema }} --schema {{ . }} --database {{ $labels.database | reReplaceAll `[^\w./:-]` `\$0` }}{{ end }}

      - alert: PgonceInboxParked
        expr: max by (job, database, schema, consumer) (pgonce_inbox_parked) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The inbox of {{ $labels.consumer }} has {{ $value }} parked.
          command: relay parked list --consumer {{ $labels.consumer | reReplaceAll `[^\w./:-]` `\$0` }}{{ with $labels.schema }} --schema {{ . }} --database {{ $labels.database | reReplaceAll `[^\w./:-]` `\$0` }}{{ end }}

      # Relays that are all down report nothing. The second part remembers their
      # job for a day, and the third fires for as long as no relay reports at all.
      - alert: PgonceNoActiveRelay
        expr: |
          max by (job, database, schema) (pgonce_outbox_leased) == 0
          or (max by (job) (max_over_time(pgonce_status_up[1d])) unless max by (job) (pgonce_status_up))
          or (absent(pgonce_status_up) and absent_over_time(pgonce_status_up[1d]))
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No relay is publishing{{ with $labels.job }} for {{ . }}{{ end }}.
          command: relay status

      - alert: PgonceNoOutbox
        expr: min by (job) (pgonce_status_problems{kind="no_outbox"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A pattern of {{ $labels.job }} matches no outbox.
          command: relay doctor

      # An unreadable database has no gauges, so the rules above cannot fire for it.
      - alert: PgonceStatusUnreadable
        expr: max by (job, database, schema) (pgonce_status_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No relay of {{ $labels.job }} can read its databases.
          command: relay doctor

      - record: consumer:pgonce_inbox_duplicates:rate5m
        expr: sum by (job, consumer) (rate(pgonce_inbox_messages_total{result=~"duplicate|mismatch"}[5m]))

      - record: consumer:pgonce_inbox_claims:rate5m
        expr: sum by (job, consumer) (rate(pgonce_inbox_messages_total{result=~"applied|duplicate|mismatch"}[5m]))

      # Over 5% and over 0.1 a second, unless the hour before had a third of that
      # share already. The burst after one failover ends before "for" does.
      - alert: PgonceDuplicatesJumped
        expr: |
          (consumer:pgonce_inbox_duplicates:rate5m / consumer:pgonce_inbox_claims:rate5m > 0.05)
          and (consumer:pgonce_inbox_duplicates:rate5m > 0.1)
          unless (
            consumer:pgonce_inbox_duplicates:rate5m / consumer:pgonce_inbox_claims:rate5m
            <= 3 * sum_over_time(consumer:pgonce_inbox_duplicates:rate5m[1h] offset 30m)
                 / sum_over_time(consumer:pgonce_inbox_claims:rate5m[1h] offset 30m)
          )
        for: 6m
        labels: {severity: warning}
        annotations:
          summary: The share of duplicates at {{ $labels.consumer }} has jumped.
          command: relay trace BIZ_ID
