# promtool test rules alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: among many outboxes, the sound ones hide none that is in trouble
    interval: 1m
    input_series:
      - {series: 'pgonce_outbox_leased{job="shop",database="db:5432/shop",schema="tenant_1"}', values: 1x20}
      - {series: 'pgonce_outbox_leased{job="shop",database="db:5432/shop",schema="tenant_2"}', values: 0x20}
      - {series: 'pgonce_outbox_parked{job="shop",database="db:5432/shop",schema="tenant_1"}', values: 2x20}
      - {series: 'pgonce_status_up{job="shop",database="db:5432/shop",schema="*"}', values: 1x20}
      - {series: 'pgonce_status_up{job="shop",database="other:5432/shop",schema="*"}', values: 0x20}
      - {series: 'pgonce_status_problems{job="shop",kind="no_outbox"}', values: 1x20}
    alert_rule_test:
      - alertname: PgonceNoActiveRelay
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: shop, database: "db:5432/shop", schema: tenant_2, severity: critical}
            exp_annotations: {summary: No relay is publishing for shop., command: relay status}
      - alertname: PgonceOutboxParked
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: shop, database: "db:5432/shop", schema: tenant_1, severity: warning}
            exp_annotations: {summary: The outbox of shop has 2 parked., command: "relay parked list --schema tenant_1 --database db:5432/shop"}
      - alertname: PgonceStatusUnreadable
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: shop, database: "other:5432/shop", schema: "*", severity: critical}
            exp_annotations: {summary: No relay of shop can read its databases., command: relay doctor}
      - alertname: PgonceNoOutbox
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: shop, severity: warning}
            exp_annotations: {summary: A pattern of shop matches no outbox., command: relay doctor}

  - name: a lasting stall fires once for both relays, and a short one never
    interval: 1m
    input_series:
      - {series: 'pgonce_outbox_oldest_age_seconds{job="orders",instance="a"}', values: 0 0 61+60x4 0}
      - {series: 'pgonce_outbox_oldest_age_seconds{job="orders",instance="b"}', values: 0 0 61+60x4 0}
      - {series: 'pgonce_outbox_oldest_age_seconds{job="stock",instance="c"}', values: 0 0 0 61 121 0 0 0}
    alert_rule_test:
      - {alertname: PgonceOutboxStalled, eval_time: 3m}
      - alertname: PgonceOutboxStalled
        eval_time: 4m
        exp_alerts:
          - exp_labels: {job: orders, severity: critical}
            exp_annotations: {summary: An event of orders has been due for over a minute., command: relay status}
      - {alertname: PgonceOutboxStalled, eval_time: 7m}

  - name: only the consumer that falls behind fires
    interval: 1m
    input_series:
      - {series: 'pgonce_inbox_lag_age_seconds{job="orders",consumer="stock"}', values: 1+60x12}
      - {series: 'pgonce_inbox_lag_age_seconds{job="orders",consumer="mail"}', values: 20x12}
    alert_rule_test:
      - {alertname: PgonceConsumerStalled, eval_time: 9m}
      - alertname: PgonceConsumerStalled
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: orders, consumer: stock, severity: critical}
            exp_annotations: {summary: stock is over five minutes behind., command: relay status}

  - name: a lag is unreadable only when no relay has read it for a while
    interval: 1m
    input_series:
      - {series: 'pgonce_inbox_lag_up{job="orders",consumer="stock",instance="a"}', values: 1 0x5 1}
      - {series: 'pgonce_inbox_lag_up{job="orders",consumer="mail",instance="a"}', values: 0x7}
      - {series: 'pgonce_inbox_lag_up{job="orders",consumer="mail",instance="b"}', values: 1x7}
    alert_rule_test:
      - {alertname: PgonceLagUnreadable, eval_time: 5m}
      - alertname: PgonceLagUnreadable
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: orders, consumer: stock, severity: warning}
            exp_annotations: {summary: "No relay can read the lag of stock, so a stall would go unnoticed.", command: relay status}
      - {alertname: PgonceLagUnreadable, eval_time: 7m}

  - name: anomalies fire at once, once for both relays, and until they are cleared
    interval: 1m
    input_series:
      - {series: 'pgonce_inbox_skipped{job="orders",consumer="stock",topic="orders",instance="a"}', values: 0 27x60 0}
      - {series: 'pgonce_inbox_skipped{job="orders",consumer="stock",topic="orders",instance="b"}', values: 0 27x60 0}
      - {series: 'pgonce_inbox_skipped{job="orders",consumer="stock",topic="refunds",instance="a"}', values: 0x62}
      - {series: 'pgonce_inbox_mismatches{job="orders",consumer="stock",topic="orders"}', values: 0 1x60 0}
      - {series: 'pgonce_inbox_mismatches{job="orders",consumer="mail",topic="orders"}', values: 0x62}
      - {series: 'pgonce_outbox_rewinds{job="orders"}', values: 0 1x60 0}
    alert_rule_test:
      - alertname: PgonceRecordsSkipped
        eval_time: 1m
        exp_alerts: &skipped
          - exp_labels: {job: orders, consumer: stock, topic: orders, severity: critical}
            exp_annotations:
              summary: Records of orders left the broker before stock had read them.
              command: relay anomalies list skipped --consumer stock
      - alertname: PgonceBizIDReused
        eval_time: 1m
        exp_alerts: &reused
          - exp_labels: {job: orders, consumer: stock, topic: orders, severity: warning}
            exp_annotations:
              summary: stock got different payloads under one biz ID on orders.
              command: relay anomalies list mismatch --consumer stock
      - alertname: PgonceOutboxRewound
        eval_time: 1m
        exp_alerts: &rewound
          - exp_labels: {job: orders, severity: critical}
            exp_annotations:
              summary: The database of orders went back, and may lack events that were published.
              command: relay anomalies list rewind
      - {alertname: PgonceRecordsSkipped, eval_time: 61m, exp_alerts: *skipped}
      - {alertname: PgonceBizIDReused, eval_time: 61m, exp_alerts: *reused}
      - {alertname: PgonceOutboxRewound, eval_time: 61m, exp_alerts: *rewound}
      - {alertname: PgonceRecordsSkipped, eval_time: 62m}
      - {alertname: PgonceBizIDReused, eval_time: 62m}
      - {alertname: PgonceOutboxRewound, eval_time: 62m}

  - name: parked messages fire until they are dealt with, and standbys do not add up
    interval: 1m
    input_series:
      - {series: 'pgonce_outbox_parked{job="orders",instance="a"}', values: 0 2 2 0}
      - {series: 'pgonce_outbox_parked{job="orders",instance="b"}', values: 0 2 2 0}
      - {series: 'pgonce_inbox_parked{job="orders",consumer="stock"}', values: 0 1 1 0}
      - {series: 'pgonce_inbox_parked{job="orders",consumer="mail"}', values: 0 0 0 0}
    alert_rule_test:
      - alertname: PgonceOutboxParked
        eval_time: 2m
        exp_alerts:
          - exp_labels: {job: orders, severity: warning}
            exp_annotations: {summary: The outbox of orders has 2 parked., command: relay parked list}
      - alertname: PgonceInboxParked
        eval_time: 2m
        exp_alerts:
          - exp_labels: {job: orders, consumer: stock, severity: warning}
            exp_annotations: {summary: The inbox of stock has 1 parked., command: relay parked list --consumer stock}
      - {alertname: PgonceOutboxParked, eval_time: 3m}
      - {alertname: PgonceInboxParked, eval_time: 3m}

  - name: a free lease and vanished relays fire, and a failover does not
    interval: 1m
    input_series:
      - {series: 'pgonce_status_up{job="free"}', values: 1x5}
      - {series: 'pgonce_outbox_leased{job="free"}', values: 1 1 0 0 0}
      - {series: 'pgonce_status_up{job="gone"}', values: 1 1 stale}
      - {series: 'pgonce_outbox_leased{job="gone"}', values: 1 1 stale}
      - {series: 'pgonce_status_up{job="failover",instance="a"}', values: 1 1 stale}
      - {series: 'pgonce_status_up{job="failover",instance="b"}', values: 1x5}
      - {series: 'pgonce_outbox_leased{job="failover",instance="b"}', values: 1 1 1 0 1}
    alert_rule_test:
      - {alertname: PgonceNoActiveRelay, eval_time: 2m}
      - alertname: PgonceNoActiveRelay
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: free, severity: critical}
            exp_annotations: {summary: No relay is publishing for free., command: relay status}
          - exp_labels: {job: gone, severity: critical}
            exp_annotations: {summary: No relay is publishing for gone., command: relay status}

  - name: a relay that was never started fires
    interval: 1m
    alert_rule_test:
      - alertname: PgonceNoActiveRelay
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No relay is publishing., command: relay status}

  - name: the status is unreadable only when no relay can read it
    interval: 1m
    input_series:
      - {series: 'pgonce_status_up{job="orders",instance="a"}', values: 1 0 0 0}
      - {series: 'pgonce_status_up{job="stock",instance="b"}', values: 1 0 0 0}
      - {series: 'pgonce_status_up{job="stock",instance="c"}', values: 1 1 1 1}
    alert_rule_test:
      - alertname: PgonceStatusUnreadable
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: orders, severity: critical}
            exp_annotations: {summary: No relay of orders can read its databases., command: relay doctor}

  - name: duplicates fire on a jump, not on a habit, one burst or a trickle
    interval: 1m
    input_series:
      - {series: 'pgonce_inbox_messages_total{job="j",consumer="jump",result="applied"}', values: 0+600x120}
      - {series: 'pgonce_inbox_messages_total{job="j",consumer="jump",result="duplicate"}', values: 0+3x100 600+300x20}
      - {series: 'pgonce_inbox_messages_total{job="j",consumer="habit",result="applied"}', values: 0+600x120}
      - {series: 'pgonce_inbox_messages_total{job="j",consumer="habit",result="duplicate"}', values: 0+300x120}
      - {series: 'pgonce_inbox_messages_total{job="j",consumer="burst",result="applied"}', values: 0+600x120}
      - {series: 'pgonce_inbox_messages_total{job="j",consumer="burst",result="duplicate"}', values: 0x103 5000x17}
      - {series: 'pgonce_inbox_messages_total{job="j",consumer="trickle",result="applied"}', values: 0+1x120}
      - {series: 'pgonce_inbox_messages_total{job="j",consumer="trickle",result="duplicate"}', values: 0x100 1+1x20}
      # It was idle before, so there is no share to compare with.
      - {series: 'pgonce_inbox_messages_total{job="j",consumer="woken",result="applied"}', values: 0x120}
      - {series: 'pgonce_inbox_messages_total{job="j",consumer="woken",result="mismatch"}', values: 0x100 300+300x20}
    alert_rule_test:
      - {alertname: PgonceDuplicatesJumped, eval_time: 100m}
      - alertname: PgonceDuplicatesJumped
        eval_time: 108m
        exp_alerts: &jumped
          - exp_labels: {job: j, consumer: jump, severity: warning}
            exp_annotations: {summary: The share of duplicates at jump has jumped., command: relay trace BIZ_ID}
          - exp_labels: {job: j, consumer: woken, severity: warning}
            exp_annotations: {summary: The share of duplicates at woken has jumped., command: relay trace BIZ_ID}
      - {alertname: PgonceDuplicatesJumped, eval_time: 110m, exp_alerts: *jumped}

  - name: a message that keeps failing fires, with a command that a shell reads as meant
    interval: 1m
    input_series:
      - {series: 'pgonce_inbox_oldest_retrying_seconds{job="orders",consumer="stock; $x"}', values: 1+60x8 0}
      - {series: 'pgonce_inbox_oldest_retrying_seconds{job="orders",consumer="mail"}', values: 40x9}
    alert_rule_test:
      - {alertname: PgonceRetryingTooLong, eval_time: 6m}
      - alertname: PgonceRetryingTooLong
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: orders, consumer: stock; $x, severity: warning}
            exp_annotations:
              summary: A message of stock; $x has been failing for over five minutes.
              command: relay parked groups --consumer stock\;\ \$x
      - {alertname: PgonceRetryingTooLong, eval_time: 9m}

  - name: stuck sagas fire once they last, and count once however many relays see them
    interval: 1m
    input_series:
      - {series: 'pgonce_saga_stuck{job="orders",consumer="shop",saga="checkout",instance="a"}', values: 0 4x10}
      - {series: 'pgonce_saga_stuck{job="orders",consumer="shop",saga="checkout",instance="b"}', values: 0 4x10}
      - {series: 'pgonce_saga_stuck{job="orders",consumer="shop",saga="returns",instance="a"}', values: 0 1 1 0x8}
    alert_rule_test:
      - {alertname: PgonceSagaStuck, eval_time: 5m}
      - alertname: PgonceSagaStuck
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: orders, consumer: shop, saga: checkout, severity: warning}
            exp_annotations: {summary: 4 sagas of checkout are stuck., command: relay sagas list --stuck}

  - name: the verdict's problems fire once they last, and a broker only if no relay reaches it
    interval: 1m
    input_series:
      - {series: 'pgonce_status_problems{job="orders",kind="consumer_down",consumer="stock"}', values: 1x20}
      - {series: 'pgonce_status_problems{job="orders",kind="limit",consumer="mail"}', values: 1x20}
      - {series: 'pgonce_status_problems{job="orders",kind="ticks_overdue"}', values: 1x20}
      - {series: 'pgonce_inbox_open_breakers{job="orders",consumer="billing"}', values: 2x20}
      - {series: 'pgonce_status_problems{job="orders",kind="paused",consumer="audit"}', values: 1x20}
      - {series: 'pgonce_status_problems{job="orders",kind="reprocess_unfinished",consumer="audit"}', values: 1x20}
      - {series: 'pgonce_status_problems{job="orders",kind="broker",instance="a"}', values: 1x20}
      - {series: 'pgonce_status_problems{job="orders",kind="broker",instance="b"}', values: 0x9 1x10}
    alert_rule_test:
      - {alertname: PgonceConsumerDown, eval_time: 1m}
      - alertname: PgonceConsumerDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: {job: orders, consumer: stock, severity: critical}
            exp_annotations: {summary: "stock takes no messages, though some are waiting.", command: relay status}
      - alertname: PgonceLimitReached
        eval_time: 1m
        exp_alerts:
          - exp_labels: {job: orders, consumer: mail, severity: critical}
            exp_annotations: {summary: "mail has reached a limit on failures, so a partition waits.", command: relay status}
      - {alertname: PgonceReprocessUnfinished, eval_time: 9m}
      - alertname: PgonceReprocessUnfinished
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: orders, consumer: audit, severity: warning}
            exp_annotations: {summary: An unfinished reprocess holds keys of audit., command: relay status}
      - {alertname: PgonceRecurringStopped, eval_time: 1m}
      - alertname: PgonceRecurringStopped
        eval_time: 2m
        exp_alerts:
          - exp_labels: {job: orders, severity: critical}
            exp_annotations: {summary: A recurring event does not tick., command: relay scheduled recurring}
      - {alertname: PgonceBreakerOpen, eval_time: 4m}
      - alertname: PgonceBreakerOpen
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: orders, consumer: billing, severity: warning}
            exp_annotations: {summary: billing keeps messages waiting behind an open breaker., command: relay status}
      - {alertname: PgonceConsumerPaused, eval_time: 14m}
      - alertname: PgonceConsumerPaused
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: orders, consumer: audit, severity: warning}
            exp_annotations: {summary: audit is still paused., command: relay status}
      - {alertname: PgonceCannotPublish, eval_time: 9m}
      - alertname: PgonceCannotPublish
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: orders, kind: broker, severity: critical}
            exp_annotations: {summary: Some or all events of orders cannot be published., command: relay status}

  - name: an excluded topic has no reader
    interval: 1m
    input_series:
      - {series: 'pgonce_status_problems{job="orders", kind="topic_unread"}', values: 1x20}
    alert_rule_test:
      - {alertname: PgonceTopicUnread, eval_time: 14m}
      - alertname: PgonceTopicUnread
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: orders, severity: warning}
            exp_annotations: {summary: The relay excludes a topic that no consumer reads from the outbox., command: relay status}
