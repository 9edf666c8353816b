# Alerts for pgonce. docs/operations.md gives each one's cause and command.
#
# Scrape the relays of one outbox as one job. Standbys report the same gauges as
# the active relay, so every rule aggregates by job.
groups:
  - name: pgonce
    rules:
      - alert: PgonceOutboxStalled
        expr: max by (job) (pgonce_outbox_oldest_age_seconds) > 60
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: An event of {{ $labels.job }} has been due for over a minute.
          command: relay status

      - alert: PgonceConsumerStalled
        expr: max by (job, consumer) (pgonce_inbox_lag_age_seconds) > 300
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.consumer }} is over five minutes behind."
          command: relay status

      # An unknown lag has no gauge, so the rule above cannot fire for it.
      - alert: PgonceLagUnreadable
        expr: max by (job, consumer) (pgonce_inbox_lag_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No relay can read the lag of {{ $labels.consumer }}, so a stall would go unnoticed.
          command: relay status

      # These three are facts on record, not passing states, so they fire at once.
      # They end when an operator runs relay anomalies clear.
      - alert: PgonceRecordsSkipped
        expr: max by (job, consumer, topic) (pgonce_inbox_skipped) > 0
        labels: {severity: critical}
        annotations:
          summary: Records of {{ $labels.topic }} left the broker before {{ $labels.consumer }} had read them.
          command: relay anomalies list skipped --consumer {{ $labels.consumer }}

      - alert: PgonceBizIDReused
        expr: max by (job, consumer, topic) (pgonce_inbox_mismatches) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.consumer }} got different payloads under one biz ID{{ with $labels.topic }} on {{ . }}{{ end }}."
          command: relay anomalies list mismatch --consumer {{ $labels.consumer }}

      - alert: PgonceOutboxRewound
        expr: max by (job) (pgonce_outbox_rewinds) > 0
        labels: {severity: critical}
        annotations:
          summary: The database of {{ $labels.job }} went back, and may lack events that were published.
          command: relay anomalies list rewind

      - alert: PgonceOutboxParked
        expr: max by (job) (pgonce_outbox_parked) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The outbox of {{ $labels.job }} has {{ $value }} parked.
          command: relay parked list

      - alert: PgonceInboxParked
        expr: max by (job, consumer) (pgonce_inbox_parked) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The inbox of {{ $labels.consumer }} has {{ $value }} parked.
          command: relay parked list --consumer {{ $labels.consumer }}

      # Relays that are all down report nothing. The second part remembers their
      # job for a day, and the third fires for as long as no relay reports at all.
      - alert: PgonceNoActiveRelay
        expr: |
          max by (job) (pgonce_outbox_leased) == 0
          or (max by (job) (max_over_time(pgonce_status_up[1d])) unless max by (job) (pgonce_status_up))
          or (absent(pgonce_status_up) and absent_over_time(pgonce_status_up[1d]))
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No relay is publishing{{ with $labels.job }} for {{ . }}{{ end }}.
          command: relay status

      # An unreadable database has no gauges, so the rules above cannot fire for it.
      - alert: PgonceStatusUnreadable
        expr: max by (job) (pgonce_status_up) == 0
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
