rule_files: [../../deploy/prometheus/rules.yml]
evaluation_interval: 1m
tests:
  - name: a healthy mesh, seen by two routers
    interval: 1m
    input_series:
      - { series: 'headway_time_to_first_token_seconds_bucket{le="1"}', values: 0+10x30 }
      - { series: 'headway_time_to_first_token_seconds_bucket{le="+Inf"}', values: 0+10x30 }
      - { series: 'headway_ttft_part_seconds_sum{part="prefill",instance="a"}', values: 0+60x30 }
      - { series: 'headway_ttft_part_seconds_sum{part="prefill",instance="b"}', values: 0+180x30 }
      - { series: 'headway_ttft_part_seconds_count{part="prefill",instance="a"}', values: 0+60x30 }
      - { series: 'headway_ttft_part_seconds_count{part="prefill",instance="b"}', values: 0+60x30 }
      - { series: 'headway_kv_blocks_in_use{group="0",rank="0",instance="a"}', values: 50x30 }
      - { series: 'headway_kv_blocks_in_use{group="0",rank="0",instance="b"}', values: 50x30 }
      - { series: 'headway_kv_blocks{group="0",rank="0",instance="a"}', values: 100x30 }
      - { series: 'headway_rank_ready{group="0",rank="0",instance="a"}', values: 1x30 }
      - { series: 'headway_rank_ready{group="0",rank="0",instance="b"}', values: 0x30 }
      - { series: 'headway_rank_requests_running{group="busy",rank="0"}', values: 3x30 }
      - { series: 'headway_steps_total{group="busy",rank="0"}', values: 0+1x30 }
      - { series: 'headway_rank_requests_running{group="idle",rank="0"}', values: 0x30 }
      - { series: 'headway_steps_total{group="idle",rank="0"}', values: 7x30 }
      - { series: headway_replays_total, values: 4x30 }
      - { series: 'headway_group_ranks{group="0",instance="a"}', values: 3x30 }
      - { series: 'headway_group_ranks{group="0",instance="b"}', values: 0x30 }
      - { series: 'headway_group_configured_ranks{group="0",instance="a"}', values: 3x30 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 25m, exp_samples: [] }
      - expr: headway:ttft_part_seconds:mean
        eval_time: 25m
        exp_samples: [{ labels: 'headway:ttft_part_seconds:mean{part="prefill"}', value: 2 }]
  - name: everything wrong
    interval: 1m
    input_series:
      - { series: 'headway_time_to_first_token_seconds_bucket{le="1"}', values: 0+1x30 }
      - { series: 'headway_time_to_first_token_seconds_bucket{le="4"}', values: 0+10x30 }
      - { series: 'headway_time_to_first_token_seconds_bucket{le="+Inf"}', values: 0+10x30 }
      - { series: 'headway_kv_blocks_in_use{group="0",rank="0"}', values: 95x30 }
      - { series: 'headway_kv_blocks{group="0",rank="0"}', values: 100x30 }
      - { series: 'headway_preemptions_total{group="0",rank="1"}', values: 0+30x30 }
      - { series: 'headway_rank_ready{group="1",rank="0"}', values: 0x30 }
      - { series: 'headway_rank_requests_running{group="0",rank="0"}', values: 3x30 }
      - { series: 'headway_steps_total{group="0",rank="0"}', values: 7x30 }
      - { series: headway_replays_total, values: 0x20 1x10 }
    promql_expr_test:
      - expr: count by (alertname, group, rank) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - { labels: '{alertname="HeadwayFirstTokenSlow"}', value: 1 }
          - { labels: '{alertname="HeadwayGroupStuck",group="0"}', value: 1 }
          - { labels: '{alertname="HeadwayGroupDown",group="1"}', value: 1 }
          - { labels: '{alertname="HeadwayKvPressure",group="0",rank="0"}', value: 1 }
          - { labels: '{alertname="HeadwayKvPressure",group="0",rank="1"}', value: 1 }
          - { labels: '{alertname="HeadwayReplays"}', value: 1 }
          - { labels: '{alertname="HeadwayDown"}', value: 1 }
  - name: a group that has lost a rank
    interval: 1m
    input_series:
      - { series: 'headway_rank_ready{group="0",rank="0"}', values: 1x30 }
      - { series: 'headway_rank_ready{group="0",rank="1"}', values: 0x30 }
      - { series: 'headway_group_ranks{group="0"}', values: 1x30 }
      - { series: 'headway_group_configured_ranks{group="0"}', values: 2x30 }
    promql_expr_test:
      - expr: count by (alertname, group, rank) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - { labels: '{alertname="HeadwayGroupShrunken",group="0"}', value: 1 }
          - { labels: '{alertname="HeadwayRankDown",group="0",rank="1"}', value: 1 }
  - name: nothing left to scrape
    interval: 1m
    input_series:
      - { series: 'headway_rank_ready{group="0",rank="0"}', values: 1x5 }
    alert_rule_test:
      - eval_time: 25m
        alertname: HeadwayDown
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: No router has a ready rank. }
  - name: certificates with 30 days and 2 days left, and one that is renewed
    interval: 1m
    input_series:
      - { series: 'headway_certificate_expiry_time_seconds{instance="a"}', values: 2592000x30 }
      - { series: 'headway_certificate_expiry_time_seconds{instance="b"}', values: 172800x30 }
      - { series: 'headway_certificate_expiry_time_seconds{instance="c"}', values: 172800x15 2592000x15 }
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="HeadwayCertificateExpiring",alertstate="firing"})
        eval_time: 25m
        exp_samples: [{ labels: '{instance="b"}', value: 1 }]
