# For `promtool test rules`: every alert fires on its failure condition, and none on a healthy system.
rule_files: [../../../charts/turnbridge/files/alerts.yaml]
tests:
  - name: healthy
    interval: 1m
    input_series:
      - {series: 'turnbridge_pool_min_warm_pods{job="turnbridge", pool="p"}', values: 2x30}
      - {series: 'turnbridge_pool_pods{job="turnbridge", pool="p", state="warm"}', values: 2x30}
      - {series: 'turnbridge_pool_min_warm_pods{job="turnbridge", pool="on-demand"}', values: 0x30}
      - {series: 'turnbridge_pool_pods{job="turnbridge", pool="on-demand", state="warm"}', values: 0x30}
      - {series: 'turnbridge_pool_waiting_claims{job="turnbridge", pool="p"}', values: 0x25 3x5}
      - {series: 'turnbridge_pool_reaped_runs_total{job="turnbridge", pool="p"}', values: 0x20 1x10}
      - {series: 'turnbridge_claims_total{job="turnbridge", outcome="ok"}', values: 0+20x30}
      - {series: 'turnbridge_claims_total{job="turnbridge", outcome="error"}', values: 0+1x30}
      - {series: 'turnbridge_turns_total{job="turnbridge", outcome="completed"}', values: 0+10x30}
      - {series: 'turnbridge_turns_total{job="turnbridge", outcome="cancelled"}', values: 0+10x30}
      - {series: 'turnbridge_turns_total{job="turnbridge", outcome="failed"}', values: 0+1x30}
      - {series: 'turnbridge_reconnects_total{job="turnbridge"}', values: 0+1x30}
      - {series: 'turnbridge_gateway_calls_total{job="turnbridge", outcome="denied"}', values: 0+10x30}
      - {series: 'turnbridge_gateway_calls_total{job="turnbridge", outcome="error"}', values: 0x30}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 30m, exp_samples: []}
  - name: no manager
    interval: 1m
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{alertname="TurnbridgeManagerDown"}', value: 1}]
  - name: every other alert fires
    interval: 1m
    input_series:
      - {series: 'turnbridge_pool_min_warm_pods{job="turnbridge", pool="p"}', values: 2x30}
      - {series: 'turnbridge_pool_pods{job="turnbridge", pool="p", state="warm"}', values: 0x30}
      - {series: 'turnbridge_pool_waiting_claims{job="turnbridge", pool="p"}', values: 3x30}
      - {series: 'turnbridge_pool_reaped_runs_total{job="turnbridge", pool="p"}', values: 0+1x30}
      - {series: 'turnbridge_claims_total{job="turnbridge", outcome="ok"}', values: 0+4x30}
      - {series: 'turnbridge_claims_total{job="turnbridge", outcome="error"}', values: 0+1x30}
      - {series: 'turnbridge_turns_total{job="turnbridge", outcome="completed"}', values: 0+4x30}
      - {series: 'turnbridge_turns_total{job="turnbridge", outcome="host_gone"}', values: 0+1x30}
      - {series: 'turnbridge_reconnects_total{job="turnbridge"}', values: 0+60x30}
      - {series: 'turnbridge_gateway_calls_total{job="turnbridge", outcome="ok"}', values: 0+10x30}
      - {series: 'turnbridge_gateway_calls_total{job="turnbridge", outcome="error"}', values: 0+1x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="TurnbridgePoolEmpty"}', value: 1}
          - {labels: '{alertname="TurnbridgeClaimsWaiting"}', value: 1}
          - {labels: '{alertname="TurnbridgeRunsAbandoned"}', value: 1}
          - {labels: '{alertname="TurnbridgeClaimsFailing"}', value: 1}
          - {labels: '{alertname="TurnbridgeTurnsFailing"}', value: 1}
          - {labels: '{alertname="TurnbridgeStreamsBreaking"}', value: 1}
          - {labels: '{alertname="TurnbridgeGatewayErrors"}', value: 1}
