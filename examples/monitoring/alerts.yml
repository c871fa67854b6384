# The thresholds suit a model that is exported every night. For a streamed one, lower those of age and of holds.
groups:
  - name: kvexport
    rules:
      - alert: KvexportDown
        expr: up{job="kvexport"} == 0
        for: 2m
        annotations:
          summary: "{{ $labels.instance }} does not answer, or refuses the API key of Prometheus."

      - alert: KvexportFailing
        expr: >-
          sum by (instance) (rate(kvexport_requests_total{status=~"5.."}[5m]))
          / sum by (instance) (rate(kvexport_requests_total[5m])) > 0.01
        for: 5m
        annotations:
          summary: "{{ $labels.instance }} fails over 1% of its requests. Its log says why."

      - alert: KvexportDamage
        expr: kvexport_damaged_reads_total unless kvexport_damaged_reads_total offset 15m == kvexport_damaged_reads_total
        annotations:
          summary: "The table {{ $labels.table }} of {{ $labels.model }} is damaged. Run `kvexport verify`."

      - alert: KvexportModelHeld
        expr: max by (model) (kvexport_model_held) == 1
        for: 1h
        annotations:
          summary: "A newer version of {{ $labels.model }} is kept back. `kvexport list` says why."

      - alert: KvexportModelOld
        expr: min by (model) (kvexport_live_version_age_seconds) > 36 * 3600
        annotations:
          summary: "The live version of {{ $labels.model }} is over 36 hours old."

      # A server's live version is older than another's while its mirror lags, whatever the pace of new versions.
      - alert: KvexportMirrorBehind
        expr: >-
          kvexport_live_version_age_seconds
          - on (model) group_left min by (model) (kvexport_live_version_age_seconds) > 300
        for: 15m
        annotations:
          summary: "{{ $labels.instance }} has an older version of {{ $labels.model }} than other servers have."

      - alert: KvexportMirrorStalled
        expr: kvexport_mirror_lag_seconds > 300
        annotations:
          summary: "The mirror at {{ $labels.instance }} has not caught up with {{ $labels.model }} for 5 minutes."

      - alert: KvexportCanaryMisses
        expr: >-
          sum by (model, table, label) (rate(kvexport_label_missing_keys_total{label!~"live|[(]number[)]"}[10m]))
          / sum by (model, table, label) (rate(kvexport_label_keys_total[10m]))
          - on (model, table) group_left
          sum by (model, table) (rate(kvexport_label_missing_keys_total{label="live"}[10m]))
          / sum by (model, table) (rate(kvexport_label_keys_total{label="live"}[10m])) > 0.05
        for: 10m
        annotations:
          summary: "{{ $labels.label }} of {{ $labels.model }} finds fewer keys of {{ $labels.table }} than live does."
