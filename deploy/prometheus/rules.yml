# Every router repeats the per-rank series, hence `max by (group, rank)`. Request series are summed.
groups:
  - name: headway-recording
    rules:
      - record: headway:ttft_seconds:p50
        expr: histogram_quantile(0.5, sum by (le) (rate(headway_time_to_first_token_seconds_bucket[5m])))
      - record: headway:ttft_seconds:p90
        expr: histogram_quantile(0.9, sum by (le) (rate(headway_time_to_first_token_seconds_bucket[5m])))
      - record: headway:ttft_seconds:p99
        expr: histogram_quantile(0.99, sum by (le) (rate(headway_time_to_first_token_seconds_bucket[5m])))
      - record: headway:ttft_part_seconds:mean
        expr: >-
          sum by (part) (rate(headway_ttft_part_seconds_sum[5m]))
          / sum by (part) (rate(headway_ttft_part_seconds_count[5m]))
      - record: headway:kv_usage:ratio
        expr: max by (group, rank) (headway_kv_blocks_in_use) / max by (group, rank) (headway_kv_blocks)

  - name: headway-alerts
    rules:
      - alert: HeadwayFirstTokenSlow
        expr: headway:ttft_seconds:p90 > 2 # Your objective, in seconds.
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: One request in ten waits over {{ $value | humanizeDuration }} for its first token.
          description: headway:ttft_part_seconds:mean shows where the time goes.
      - alert: HeadwayGroupStuck
        expr: >-
          max by (group) (headway_rank_requests_running) > 0
          and max by (group) (rate(headway_steps_total[2m])) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: Group {{ $labels.group }} has requests, but has finished no step for minutes.
      - alert: HeadwayGroupDown
        expr: max by (group) (headway_rank_ready) == 0
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: Group {{ $labels.group }} takes no requests. Its schedulers' /ready says why.
      - alert: HeadwayGroupShrunken
        expr: 0 < max by (group) (headway_group_ranks) < max by (group) (headway_group_configured_ranks)
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Group {{ $labels.group }} goes on with only {{ $value }} ranks. Its workers' logs name the lost ones.
      - alert: HeadwayRankDown # Also a rank whose worker serves its experts with no scheduler.
        expr: >-
          max by (group, rank) (headway_rank_ready) == 0
          and on (group) max by (group) (headway_rank_ready) == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Rank {{ $labels.rank }} of group {{ $labels.group }} takes no requests.
      - alert: HeadwayDown # Also when the routers, or all the ranks, are gone with their series.
        expr: absent(headway_rank_ready == 1)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: No router has a ready rank.
      - alert: HeadwayKvPressure
        expr: headway:kv_usage:ratio > 0.9 or max by (group, rank) (rate(headway_preemptions_total[5m])) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Rank {{ $labels.rank }} of group {{ $labels.group }} is short of KV blocks.
      - alert: HeadwayReplays
        expr: sum(increase(headway_replays_total[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: Requests have lost their rank and been replayed. The routers' logs name the rank.
      - alert: HeadwayCertificateExpiring
        expr: headway_certificate_expiry_time_seconds - time() < 7 * 86400 # Lower it for short-lived ones.
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The {{ $labels.certificate }} certificate of {{ $labels.instance }} expires within a week, or has expired.
          description: Renew its files. If they are renewed already, the log says why they were refused.
