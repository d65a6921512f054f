# Thresholds suit the default settings; docs/operations/monitoring.md says which to change with them.
groups:
  - name: sidstream-stream
    rules:
      # A process that is down exports nothing, so an index counts for a day after its last series.
      - alert: SidstreamNoWriter
        expr: |
          (
            group by (namespace, index) (last_over_time(sidstream_build_info[1d]))
            unless on (namespace, index) sidstream_leader == 1
          )
          or absent_over_time(sidstream_build_info[1d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            No leader for index {{ or $labels.index "(none seen)" }}: the writer is down.
          description: >-
            No process holds the leader lease, and failover to a standby has not completed. New items get no
            SIDs and consumer lag grows. Lookups still work.
          runbook_url: docs/operations/runbook.md#sidstreamnowriter

      - alert: SidstreamStalled
        expr: max by (namespace, index, part) (sidstream_stalled{part!="compaction"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Index {{ $labels.index }} is stalled in component {{ $labels.part }}."
          description: >-
            The component fails and retries, usually because Kafka, Redis or storage is unavailable. /readyz and
            `sidstream status` show the error.
          runbook_url: docs/operations/runbook.md#sidstreamstalled

      - alert: SidstreamLagging
        expr: max by (namespace, index) (sidstream_consumer_lag_records) > 10000
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "High consumer lag on index {{ $labels.index }}: {{ $value | humanize }} records."
          description: >-
            The leader consumes the input topic more slowly than producers write to it. More replicas do not add
            throughput, since they run as standbys.
          runbook_url: docs/operations/runbook.md#sidstreamlagging

      # increase() misses what was counted before a new process's first scrape.
      - alert: SidstreamDeadLetters
        expr: |
          sum by (namespace, index, reason) (
            (sidstream_dead_letters_total unless last_over_time(sidstream_dead_letters_total[1h] offset 30m))
            or increase(sidstream_dead_letters_total[30m])
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: "Index {{ $labels.index }} sent records to the dead-letter queue (DLQ): {{ $labels.reason }}."
          description: >-
            The writer rejected invalid input records. List them with `sidstream dead-letters`, and replay them
            before the topic retention expires.
          runbook_url: docs/operations/runbook.md#sidstreamdeadletters

      - alert: SidstreamOutboxBacklog
        expr: |
          max by (namespace, index) (sidstream_outbox_bytes) > 64 * 2^20
          or max by (namespace, index) (sidstream_outbox_events) > 50000
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Outbox backlog on index {{ $labels.index }}: writes to Kafka or storage are slow or failing."
          description: >-
            Commits accumulate in the log in Redis. At writer.max_log_bytes the writer applies backpressure and
            stops consuming input.
          runbook_url: docs/operations/runbook.md#sidstreamoutboxbacklog

      - alert: SidstreamRedisRepaired
        expr: |
          sum by (namespace, index) (
            (sidstream_repairs_total unless last_over_time(sidstream_repairs_total[1h] offset 1h))
            or increase(sidstream_repairs_total[1h])
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: "Redis lost acknowledged writes of index {{ $labels.index }}; the leader restored them."
          description: >-
            Likely causes are a Redis failover to a lagging replica, a restart without persistence, or a
            restored backup. No published SID changed.
          runbook_url: docs/operations/runbook.md#sidstreamredisrepaired

  - name: sidstream-versions
    rules:
      - alert: SidstreamRoomShort
        expr: max by (namespace, index, version) (sidstream_version_used_slots_ratio) > 0.8
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            Version {{ $labels.version }} of index {{ $labels.index }} is near capacity:
            {{ $value | humanizePercentage }} of its SID space is used.
          description: "When the SID space of any live version is exhausted, the writer stops consuming input."
          runbook_url: docs/operations/runbook.md#sidstreamroomshort

      # The same fraction triggers an early compaction, so the alert waits for that.
      - alert: SidstreamDisplacedClusters
        expr: |
          max by (namespace, index, version) (
            sidstream_version_displaced_clusters / clamp_min(sidstream_version_built_clusters, 1000)
          ) >= 0.01
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Codebook overflow in version {{ $labels.version }} of index {{ $labels.index }}."
          description: >-
            Some nodes have no free child code, so new clusters are assigned to another parent. Their SIDs are
            valid, but the prefixes are less accurate.
          runbook_url: docs/operations/runbook.md#sidstreamdisplacedclusters

      # The last hour against the week before it, each with enough new items to judge by.
      - alert: SidstreamDrift
        expr: |
          (
            sum by (namespace, index) (increase(sidstream_neighbour_similarity_sum[7d] offset 1h))
            / (sum by (namespace, index) (increase(sidstream_neighbour_similarity_count[7d] offset 1h)) > 1000)
          ) - (
            sum by (namespace, index) (increase(sidstream_neighbour_similarity_sum[1h]))
            / (sum by (namespace, index) (increase(sidstream_neighbour_similarity_count[1h])) > 100)
          ) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Embedding drift on index {{ $labels.index }}."
          description: >-
            The mean nearest-neighbor similarity of new items has dropped. Check for a new embedding model, or a
            distribution shift in the catalogue.
          runbook_url: docs/operations/runbook.md#sidstreamdrift

      - alert: SidstreamVectorsReplaced
        expr: max by (namespace, index) (sidstream_replaced_vectors_ratio) > 0.25
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Possible embedding model mismatch on index {{ $labels.index }}."
          description: >-
            Many existing items were updated with dissimilar embeddings. Automatic compaction is paused.
          runbook_url: docs/operations/runbook.md#sidstreamvectorsreplaced

      # Unpinned versions retire by themselves, and weekly rebuilds keep up to three of them live.
      - alert: SidstreamTooManyVersions
        expr: count by (namespace, index) (max by (namespace, index, version) (sidstream_version_pins) > 0) >= 5
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Index {{ $labels.index }} has {{ $value }} pinned versions."
          description: >-
            Each live version costs Redis memory and writer throughput. Compaction is blocked at
            compaction.max_live_versions.
          runbook_url: docs/operations/runbook.md#sidstreamtoomanyversions

      - alert: SidstreamOldPin
        expr: time() - min by (namespace, index, version) (sidstream_version_oldest_pin_timestamp_seconds) > 30 * 86400
        for: 15m
        labels: {severity: info}
        annotations:
          summary: >-
            Stale pin: version {{ $labels.version }} of index {{ $labels.index }} has been pinned for over 30
            days.
          description: "A pinned version is never retired. `sidstream versions` lists the pins."
          runbook_url: docs/operations/runbook.md#sidstreamoldpin

  - name: sidstream-compaction
    rules:
      - alert: SidstreamCompactorDown
        expr: |
          group by (namespace, index) (last_over_time(sidstream_build_info[1d]))
          unless on (namespace, index) sidstream_compaction_waiting
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Compactor of index {{ $labels.index }} is down."
          description: >-
            Prometheus scrapes no compactor. No version is rebuilt or retired, and no segments are merged. Check
            for a crash loop or an OOM kill.
          runbook_url: docs/operations/runbook.md#sidstreamcompactordown

      - alert: SidstreamCompactionWaiting
        expr: max by (namespace, index) (sidstream_compaction_waiting) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Compaction of index {{ $labels.index }} is blocked: too many live versions."
          description: "A rebuild is due, but compaction.max_live_versions is reached. Unpin and retire a version."
          runbook_url: docs/operations/runbook.md#sidstreamcompactionwaiting

      - alert: SidstreamCompactionFailing
        expr: max by (namespace, index) (sidstream_stalled{part="compaction"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Compaction of index {{ $labels.index }} is failing."
          description: "The compactor fails and retries. Its /readyz shows the error."
          runbook_url: docs/operations/runbook.md#sidstreamcompactionfailing

      - alert: SidstreamCompactionDropped
        expr: max by (namespace, index) (sidstream_compaction_dropped) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The latest rebuild of index {{ $labels.index }} was dropped."
          description: >-
            The rebuild was not published, usually because it failed the quality gate. The active version is
            unchanged. `sidstream status` shows the reason.
          runbook_url: docs/operations/runbook.md#sidstreamcompactiondropped

      # Looking back keeps this firing while a compactor that runs out of memory is restarted again and again.
      - alert: SidstreamCompactionOverdue
        expr: |
          time() - max by (namespace, index) (max_over_time(sidstream_compaction_last_success_timestamp_seconds[1h]))
          > 8 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Compaction of index {{ $labels.index }} is overdue: no successful rebuild for eight days."
          description: "Check the other compaction alerts, then the compactor for restarts or OOM kills."
          runbook_url: docs/operations/runbook.md#sidstreamcompactionoverdue

      - alert: SidstreamTooManySegments
        expr: max by (namespace, index) (sidstream_segment_files) > 2000
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Index {{ $labels.index }} has too many segment files: {{ $value }}."
          description: >-
            A new leader reads every segment, so failover is slow. Check that the compactor is merging segments.
          runbook_url: docs/operations/runbook.md#sidstreamtoomanysegments
