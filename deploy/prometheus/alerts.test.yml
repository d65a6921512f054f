# promtool test rules alerts.test.yml
# Index "bad" has the fault. Index "good" is just short of it, and must stay quiet.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: the only writer dies, while another index fails over
    interval: 1m
    input_series:
      - {series: 'sidstream_build_info{index="bad"}', values: 1x5 stale}
      - {series: 'sidstream_build_info{index="good"}', values: 1x20}
      - {series: 'sidstream_leader{index="bad"}', values: 1x5 stale}
      - {series: 'sidstream_leader{index="good", instance="a"}', values: 1x5 stale}
      - {series: 'sidstream_leader{index="good", instance="b"}', values: 0x6 1x20}
    alert_rule_test:
      - {eval_time: 7m, alertname: SidstreamNoWriter}
      - eval_time: 9m
        alertname: SidstreamNoWriter
        exp_alerts:
          - exp_labels: {severity: critical, index: bad}
            exp_annotations:
              summary: "No leader for index bad: the writer is down."
              description: >-
                No process holds the leader lease, and failover to a standby has not completed. New items get no
                SIDs and consumer lag grows. Lookups still work.
              runbook_url: docs/operations/runbook.md#sidstreamnowriter

  - name: a writer in another namespace does not count
    interval: 1m
    input_series:
      - {series: 'sidstream_build_info{index="bad", namespace="live"}', values: 1x9}
      - {series: 'sidstream_leader{index="bad", namespace="live"}', values: 0x9}
      - {series: 'sidstream_build_info{index="bad", namespace="staging"}', values: 1x9}
      - {series: 'sidstream_leader{index="bad", namespace="staging"}', values: 1x9}
    alert_rule_test:
      - eval_time: 3m
        alertname: SidstreamNoWriter
        exp_alerts:
          - exp_labels: {severity: critical, index: bad, namespace: live}
            exp_annotations:
              summary: "No leader for index bad: the writer is down."
              description: >-
                No process holds the leader lease, and failover to a standby has not completed. New items get no
                SIDs and consumer lag grows. Lookups still work.
              runbook_url: docs/operations/runbook.md#sidstreamnowriter

  - name: nothing has ever been scraped
    interval: 1m
    input_series: []
    alert_rule_test:
      - eval_time: 3m
        alertname: SidstreamNoWriter
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No leader for index (none seen): the writer is down."
              description: >-
                No process holds the leader lease, and failover to a standby has not completed. New items get no
                SIDs and consumer lag grows. Lookups still work.
              runbook_url: docs/operations/runbook.md#sidstreamnowriter

  - name: a stall that lasts
    interval: 1m
    input_series:
      - {series: 'sidstream_stalled{index="bad", part="publish"}', values: 0 1x9}
      - {series: 'sidstream_stalled{index="good", part="publish"}', values: 0 1 1 0x9}
      - {series: 'sidstream_stalled{index="good", part="compaction"}', values: 1x9}
    alert_rule_test:
      - {eval_time: 2m, alertname: SidstreamStalled}
      - eval_time: 4m
        alertname: SidstreamStalled
        exp_alerts:
          - exp_labels: {severity: critical, index: bad, part: publish}
            exp_annotations:
              summary: "Index bad is stalled in component publish."
              description: >-
                The component fails and retries, usually because Kafka, Redis or storage is unavailable. /readyz
                and `sidstream status` show the error.
              runbook_url: docs/operations/runbook.md#sidstreamstalled

  - name: lag that lasts
    interval: 1m
    input_series:
      - {series: 'sidstream_consumer_lag_records{index="bad"}', values: 20000x20}
      - {series: 'sidstream_consumer_lag_records{index="good"}', values: 20000x8 9000x12}
    alert_rule_test:
      - {eval_time: 9m, alertname: SidstreamLagging}
      - eval_time: 11m
        alertname: SidstreamLagging
        exp_alerts:
          - exp_labels: {severity: warning, index: bad}
            exp_annotations:
              summary: "High consumer lag on index bad: 20k records."
              description: >-
                The leader consumes the input topic more slowly than producers write to it. More replicas do not
                add throughput, since they run as standbys.
              runbook_url: docs/operations/runbook.md#sidstreamlagging

  - name: one dead letter
    interval: 1m
    input_series:
      - {series: 'sidstream_dead_letters_total{index="bad", reason="nan_value"}', values: 0x60 1x60}
      - {series: 'sidstream_dead_letters_total{index="good", reason="nan_value"}', values: 0x120}
    alert_rule_test:
      - {eval_time: 60m, alertname: SidstreamDeadLetters}
      - eval_time: 62m
        alertname: SidstreamDeadLetters
        exp_alerts:
          - exp_labels: {severity: warning, index: bad, reason: nan_value}
            exp_annotations:
              summary: "Index bad sent records to the dead-letter queue (DLQ): nan_value."
              description: >-
                The writer rejected invalid input records. List them with `sidstream dead-letters`, and replay
                them before the topic retention expires.
              runbook_url: docs/operations/runbook.md#sidstreamdeadletters
      - {eval_time: 95m, alertname: SidstreamDeadLetters}

  - name: a dead letter before the first scrape
    interval: 1m
    input_series:
      - {series: 'sidstream_dead_letters_total{index="bad", reason="nan_value"}', values: 1x60}
      - {series: 'sidstream_dead_letters_total{index="good", reason="nan_value"}', values: 0x60}
    alert_rule_test:
      - eval_time: 1m
        alertname: SidstreamDeadLetters
        exp_alerts:
          - exp_labels: {severity: warning, index: bad, reason: nan_value}
            exp_annotations:
              summary: "Index bad sent records to the dead-letter queue (DLQ): nan_value."
              description: >-
                The writer rejected invalid input records. List them with `sidstream dead-letters`, and replay
                them before the topic retention expires.
              runbook_url: docs/operations/runbook.md#sidstreamdeadletters
      - {eval_time: 35m, alertname: SidstreamDeadLetters}

  - name: the log grows
    interval: 1m
    input_series:
      - {series: 'sidstream_outbox_bytes{index="bad"}', values: 7e7x9}
      - {series: 'sidstream_outbox_bytes{index="good"}', values: 4e7x9}
    alert_rule_test:
      - {eval_time: 4m, alertname: SidstreamOutboxBacklog}
      - eval_time: 6m
        alertname: SidstreamOutboxBacklog
        exp_alerts:
          - exp_labels: {severity: warning, index: bad}
            exp_annotations:
              summary: "Outbox backlog on index bad: writes to Kafka or storage are slow or failing."
              description: >-
                Commits accumulate in the log in Redis. At writer.max_log_bytes the writer applies backpressure
                and stops consuming input.
              runbook_url: docs/operations/runbook.md#sidstreamoutboxbacklog

  - name: unpublished events pile up
    interval: 1m
    input_series:
      - {series: 'sidstream_outbox_events{index="bad"}', values: 60000x9}
      - {series: 'sidstream_outbox_events{index="good"}', values: 8000x9}
    alert_rule_test:
      - {eval_time: 4m, alertname: SidstreamOutboxBacklog}
      - eval_time: 6m
        alertname: SidstreamOutboxBacklog
        exp_alerts:
          - exp_labels: {severity: warning, index: bad}
            exp_annotations:
              summary: "Outbox backlog on index bad: writes to Kafka or storage are slow or failing."
              description: >-
                Commits accumulate in the log in Redis. At writer.max_log_bytes the writer applies backpressure
                and stops consuming input.
              runbook_url: docs/operations/runbook.md#sidstreamoutboxbacklog

  - name: a repair
    interval: 1m
    input_series:
      - {series: 'sidstream_repairs_total{index="bad"}', values: 0x90 1x90}
      - {series: 'sidstream_repairs_total{index="good"}', values: 0x180}
    alert_rule_test:
      - {eval_time: 90m, alertname: SidstreamRedisRepaired}
      - eval_time: 92m
        alertname: SidstreamRedisRepaired
        exp_alerts:
          - exp_labels: {severity: warning, index: bad}
            exp_annotations:
              summary: "Redis lost acknowledged writes of index bad; the leader restored them."
              description: >-
                Likely causes are a Redis failover to a lagging replica, a restart without persistence, or a
                restored backup. No published SID changed.
              runbook_url: docs/operations/runbook.md#sidstreamredisrepaired
      - {eval_time: 155m, alertname: SidstreamRedisRepaired}

  - name: a repair before the first scrape
    interval: 1m
    input_series:
      - {series: 'sidstream_repairs_total{index="bad"}', values: 1x90}
      - {series: 'sidstream_repairs_total{index="good"}', values: 0x90}
    alert_rule_test:
      - eval_time: 1m
        alertname: SidstreamRedisRepaired
        exp_alerts:
          - exp_labels: {severity: warning, index: bad}
            exp_annotations:
              summary: "Redis lost acknowledged writes of index bad; the leader restored them."
              description: >-
                Likely causes are a Redis failover to a lagging replica, a restart without persistence, or a
                restored backup. No published SID changed.
              runbook_url: docs/operations/runbook.md#sidstreamredisrepaired
      - {eval_time: 65m, alertname: SidstreamRedisRepaired}

  - name: most SIDs are used up
    interval: 1m
    input_series:
      - {series: 'sidstream_version_used_slots_ratio{index="bad", version="3"}', values: 0.85x20}
      - {series: 'sidstream_version_used_slots_ratio{index="good", version="3"}', values: 0.79x20}
    alert_rule_test:
      - {eval_time: 14m, alertname: SidstreamRoomShort}
      - eval_time: 16m
        alertname: SidstreamRoomShort
        exp_alerts:
          - exp_labels: {severity: warning, index: bad, version: 3}
            exp_annotations:
              summary: "Version 3 of index bad is near capacity: 85% of its SID space is used."
              description: "When the SID space of any live version is exhausted, the writer stops consuming input."
              runbook_url: docs/operations/runbook.md#sidstreamroomshort

  - name: displaced clusters
    interval: 1m
    input_series:
      - {series: 'sidstream_version_displaced_clusters{index="bad", version="3"}', values: 50x70}
      - {series: 'sidstream_version_displaced_clusters{index="good", version="3"}', values: 9x70}
      - {series: 'sidstream_version_built_clusters{index="bad", version="3"}', values: 4000x70}
      - {series: 'sidstream_version_built_clusters{index="good", version="3"}', values: 20x70}
    alert_rule_test:
      - {eval_time: 59m, alertname: SidstreamDisplacedClusters}
      - eval_time: 61m
        alertname: SidstreamDisplacedClusters
        exp_alerts:
          - exp_labels: {severity: warning, index: bad, version: 3}
            exp_annotations:
              summary: "Codebook overflow in version 3 of index bad."
              description: >-
                Some nodes have no free child code, so new clusters are assigned to another parent. Their SIDs
                are valid, but the prefixes are less accurate.
              runbook_url: docs/operations/runbook.md#sidstreamdisplacedclusters

  - name: similarity falls from 0.9 to 0.6, or to 0.85, or among too few items
    interval: 1m
    input_series:
      - {series: 'sidstream_neighbour_similarity_count{index="bad"}', values: 0+100x200}
      - {series: 'sidstream_neighbour_similarity_count{index="good"}', values: 0+100x200}
      - {series: 'sidstream_neighbour_similarity_sum{index="bad"}', values: 0+90x120 10860+60x80}
      - {series: 'sidstream_neighbour_similarity_sum{index="good"}', values: 0+90x120 10885+85x80}
      - {series: 'sidstream_neighbour_similarity_count{index="quiet"}', values: 0+100x100 10001+1x100}
      - {series: 'sidstream_neighbour_similarity_sum{index="quiet"}', values: 0+90x100 9000x100}
    alert_rule_test:
      - {eval_time: 120m, alertname: SidstreamDrift}
      - eval_time: 190m
        alertname: SidstreamDrift
        exp_alerts:
          - exp_labels: {severity: warning, index: bad}
            exp_annotations:
              summary: "Embedding drift on index bad."
              description: >-
                The mean nearest-neighbor similarity of new items has dropped. Check for a new embedding model,
                or a distribution shift in the catalogue.
              runbook_url: docs/operations/runbook.md#sidstreamdrift

  - name: another model's vectors replace a catalogue
    interval: 1m
    input_series:
      - {series: 'sidstream_replaced_vectors_ratio{index="bad"}', values: 0+0.1x10}
      - {series: 'sidstream_replaced_vectors_ratio{index="good"}', values: 0+0.01x10}
    alert_rule_test:
      - {eval_time: 4m, alertname: SidstreamVectorsReplaced}
      - eval_time: 6m
        alertname: SidstreamVectorsReplaced
        exp_alerts:
          - exp_labels: {severity: warning, index: bad}
            exp_annotations:
              summary: "Possible embedding model mismatch on index bad."
              description: >-
                Many existing items were updated with dissimilar embeddings. Automatic compaction is paused.
              runbook_url: docs/operations/runbook.md#sidstreamvectorsreplaced

  - name: five pinned versions
    interval: 1m
    input_series:
      - {series: 'sidstream_version_pins{index="bad", version="1"}', values: 1x70}
      - {series: 'sidstream_version_pins{index="bad", version="2"}', values: 1x70}
      - {series: 'sidstream_version_pins{index="bad", version="3"}', values: 1x70}
      - {series: 'sidstream_version_pins{index="bad", version="4"}', values: 1x70}
      - {series: 'sidstream_version_pins{index="bad", version="5"}', values: 1x70}
      - {series: 'sidstream_version_pins{index="good", version="1"}', values: 9x70}
      - {series: 'sidstream_version_pins{index="good", version="2"}', values: 0x70}
      - {series: 'sidstream_version_pins{index="good", version="3"}', values: 0x70}
      - {series: 'sidstream_version_pins{index="good", version="4"}', values: 0x70}
      - {series: 'sidstream_version_pins{index="good", version="5"}', values: 0x70}
    alert_rule_test:
      - {eval_time: 59m, alertname: SidstreamTooManyVersions}
      - eval_time: 61m
        alertname: SidstreamTooManyVersions
        exp_alerts:
          - exp_labels: {severity: warning, index: bad}
            exp_annotations:
              summary: "Index bad has 5 pinned versions."
              description: >-
                Each live version costs Redis memory and writer throughput. Compaction is blocked at
                compaction.max_live_versions.
              runbook_url: docs/operations/runbook.md#sidstreamtoomanyversions

  - name: pins of 31 and 29 days
    interval: 1m
    input_series:
      - {series: 'sidstream_version_oldest_pin_timestamp_seconds{index="bad", version="3"}', values: -2678400x20}
      - {series: 'sidstream_version_oldest_pin_timestamp_seconds{index="good", version="3"}', values: -2505600x20}
    alert_rule_test:
      - {eval_time: 14m, alertname: SidstreamOldPin}
      - eval_time: 16m
        alertname: SidstreamOldPin
        exp_alerts:
          - exp_labels: {severity: info, index: bad, version: 3}
            exp_annotations:
              summary: "Stale pin: version 3 of index bad has been pinned for over 30 days."
              description: "A pinned version is never retired. `sidstream versions` lists the pins."
              runbook_url: docs/operations/runbook.md#sidstreamoldpin

  - name: the compactor dies
    interval: 1m
    input_series:
      - {series: 'sidstream_build_info{index="bad"}', values: 1x30}
      - {series: 'sidstream_build_info{index="good"}', values: 1x30}
      - {series: 'sidstream_compaction_waiting{index="bad"}', values: 0x5 stale}
      - {series: 'sidstream_compaction_waiting{index="good"}', values: 0x30}
    alert_rule_test:
      - {eval_time: 20m, alertname: SidstreamCompactorDown}
      - eval_time: 22m
        alertname: SidstreamCompactorDown
        exp_alerts:
          - exp_labels: {severity: warning, index: bad}
            exp_annotations:
              summary: "Compactor of index bad is down."
              description: >-
                Prometheus scrapes no compactor. No version is rebuilt or retired, and no segments are merged.
                Check for a crash loop or an OOM kill.
              runbook_url: docs/operations/runbook.md#sidstreamcompactordown

  - name: a rebuild waits
    interval: 1m
    input_series:
      - {series: 'sidstream_compaction_waiting{index="bad"}', values: 1x70}
      - {series: 'sidstream_compaction_waiting{index="good"}', values: 1x50 0x20}
    alert_rule_test:
      - {eval_time: 59m, alertname: SidstreamCompactionWaiting}
      - eval_time: 61m
        alertname: SidstreamCompactionWaiting
        exp_alerts:
          - exp_labels: {severity: warning, index: bad}
            exp_annotations:
              summary: "Compaction of index bad is blocked: too many live versions."
              description: >-
                A rebuild is due, but compaction.max_live_versions is reached. Unpin and retire a version.
              runbook_url: docs/operations/runbook.md#sidstreamcompactionwaiting

  - name: compaction fails
    interval: 1m
    input_series:
      - {series: 'sidstream_stalled{index="bad", part="compaction"}', values: 1x20}
      - {series: 'sidstream_stalled{index="good", part="compaction"}', values: 1x10 0x10}
    alert_rule_test:
      - {eval_time: 14m, alertname: SidstreamCompactionFailing}
      - eval_time: 16m
        alertname: SidstreamCompactionFailing
        exp_alerts:
          - exp_labels: {severity: warning, index: bad}
            exp_annotations:
              summary: "Compaction of index bad is failing."
              description: "The compactor fails and retries. Its /readyz shows the error."
              runbook_url: docs/operations/runbook.md#sidstreamcompactionfailing

  - name: a rebuild is dropped
    interval: 1m
    input_series:
      - {series: 'sidstream_compaction_dropped{index="bad"}', values: 1x9 0x9}
      - {series: 'sidstream_compaction_dropped{index="good"}', values: 0x20}
    alert_rule_test:
      - {eval_time: 4m, alertname: SidstreamCompactionDropped}
      - eval_time: 6m
        alertname: SidstreamCompactionDropped
        exp_alerts:
          - exp_labels: {severity: warning, index: bad}
            exp_annotations:
              summary: "The latest rebuild of index bad was dropped."
              description: >-
                The rebuild was not published, usually because it failed the quality gate. The active version is
                unchanged. `sidstream status` shows the reason.
              runbook_url: docs/operations/runbook.md#sidstreamcompactiondropped
      - {eval_time: 11m, alertname: SidstreamCompactionDropped}

  - name: nine days without a rebuild, with a compactor that restarts
    interval: 1m
    input_series:
      - {series: 'sidstream_compaction_last_success_timestamp_seconds{index="bad"}', values: -777600x20 stale _x10 -777600x40}
      - {series: 'sidstream_compaction_last_success_timestamp_seconds{index="good"}', values: -604800x70}
    alert_rule_test:
      - {eval_time: 59m, alertname: SidstreamCompactionOverdue}
      - eval_time: 61m
        alertname: SidstreamCompactionOverdue
        exp_alerts:
          - exp_labels: {severity: warning, index: bad}
            exp_annotations:
              summary: "Compaction of index bad is overdue: no successful rebuild for eight days."
              description: "Check the other compaction alerts, then the compactor for restarts or OOM kills."
              runbook_url: docs/operations/runbook.md#sidstreamcompactionoverdue

  - name: segment files pile up
    interval: 1m
    input_series:
      - {series: 'sidstream_segment_files{index="bad"}', values: 2500x70}
      - {series: 'sidstream_segment_files{index="good"}', values: 1500x70}
    alert_rule_test:
      - {eval_time: 59m, alertname: SidstreamTooManySegments}
      - eval_time: 61m
        alertname: SidstreamTooManySegments
        exp_alerts:
          - exp_labels: {severity: warning, index: bad}
            exp_annotations:
              summary: "Index bad has too many segment files: 2500."
              description: >-
                A new leader reads every segment, so failover is slow. Check that the compactor is merging
                segments.
              runbook_url: docs/operations/runbook.md#sidstreamtoomanysegments
