# Prometheus reads this file as it is, for targets in the job `turnbridge`. The chart substitutes its own job and namespace.
groups:
  - name: turnbridge
    rules:
      - alert: TurnbridgeManagerDown
        expr: absent(turnbridge_pool_min_warm_pods{job="turnbridge"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No pool manager reports, so pools do not grow and abandoned pods stay.
          description: Read the manager's log. If it runs, check that monitoring.scrapeFrom admits Prometheus.
      - alert: TurnbridgePoolEmpty
        expr: >-
          max by (pool) (turnbridge_pool_pods{job="turnbridge", state="warm"}) == 0
          and max by (pool) (turnbridge_pool_min_warm_pods{job="turnbridge"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The pool {{ $labels.pool }} has no warm pod.
          description: "`worker-proxy status` says why pods do not start. If they do, raise warm.min."
      - alert: TurnbridgeClaimsWaiting
        expr: max by (pool) (turnbridge_pool_waiting_claims{job="turnbridge"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Runs keep waiting for pods of the pool {{ $labels.pool }}.
          description: Raise warm.max, or add cluster capacity.
      - alert: TurnbridgeRunsAbandoned
        expr: sum by (pool) (increase(turnbridge_pool_reaped_runs_total{job="turnbridge"}[1h])) > 5
        labels: {severity: warning}
        annotations:
          summary: Runs in the pool {{ $labels.pool }} were reaped because their Leases were not renewed.
          description: Workers crash without attaching again, or drop runs without releasing them.
      - alert: TurnbridgeClaimsFailing
        expr: >-
          sum(rate(turnbridge_claims_total{job="turnbridge", outcome="error"}[10m]))
          / sum(rate(turnbridge_claims_total{job="turnbridge"}[10m])) > 0.1
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: More than a tenth of claims get no host.
          description: Run `worker-proxy doctor` with --pool where a worker runs. It also checks certificates.
      - alert: TurnbridgeTurnsFailing
        expr: >-
          sum(rate(turnbridge_turns_total{job="turnbridge", outcome!~"completed|cancelled|detached"}[10m]))
          / sum(rate(turnbridge_turns_total{job="turnbridge"}[10m])) > 0.1
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: More than a tenth of turns fail.
          description: The log lines "turn failed" have the codes. With host_gone, look for evictions and OOM kills.
      - alert: TurnbridgeStreamsBreaking
        expr: sum(rate(turnbridge_reconnects_total{job="turnbridge"}[10m])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Workers keep reconnecting to their hosts.
          description: Turns continue, but the network drops connections, or hosts are short of CPU.
      - alert: TurnbridgeGatewayErrors
        expr: >-
          sum(rate(turnbridge_gateway_calls_total{job="turnbridge", outcome="error"}[5m]))
          / sum(rate(turnbridge_gateway_calls_total{job="turnbridge"}[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The gateway fails more than a twentieth of calls.
          description: It cannot use its database, or cannot fetch an issuer's keys. Its log says which.
