groups:
  - name: warmgate
    rules:
      - alert: WarmgateRequestsFail
        expr: |
          sum by (model) (rate(warmgate_requests_total{outcome=~"broken|unavailable|gateway_error|engine_error"}[5m]))
            / sum by (model) (rate(warmgate_requests_total[5m])) > 0.01
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of the requests for {{ $labels.model }} fail. See `warmgate status`."

      - alert: WarmgateOverloaded
        expr: sum by (model) (rate(warmgate_requests_total{outcome="overloaded"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests for {{ $labels.model }} get 429. Raise `replicas` or `max_requests`."

      # Set the objectives of these two for your own users. The bounds must be buckets' ones.
      - alert: WarmgateFirstTokenSlow
        expr: |
          sum by (model) (rate(warmgate_time_to_first_token_by_priority_seconds_bucket{priority="high",le="5.0"}[10m]))
            / sum by (model) (rate(warmgate_time_to_first_token_by_priority_seconds_count{priority="high"}[10m])) < 0.95
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the high-priority requests for {{ $labels.model }} wait more than 5 s. See `warmgate why --slowest`."

      - alert: WarmgateStreamsCrawl
        expr: |
          sum by (model) (rate(warmgate_time_per_output_token_seconds_bucket{le="0.25"}[10m]))
            / sum by (model) (rate(warmgate_time_per_output_token_seconds_count[10m])) < 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 10% of the streams of {{ $labels.model }} get less than four tokens a second. Add replicas, or a host_cache."

      # The wait outlasts the load of a large model.
      - alert: WarmgateReplicasMissing
        expr: |
          max by (model) (warmgate_replicas{state="ready"}) < max by (model) (warmgate_replicas_wanted)
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} has fewer replicas than wanted. `warmgate status` says why."

      - alert: WarmgateReplicasKeepFailing
        expr: sum by (model) (increase(warmgate_replica_restarts_total[30m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: "Replicas of {{ $labels.model }} keep failing. See `warmgate logs REPLICA --previous`."

      - alert: WarmgateReplicaEjected
        expr: max by (model, replica) (increase(warmgate_replica_ejections_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.replica }} was ejected for failing requests that other replicas answer. See its log."

      - alert: WarmgateRollStopped
        expr: max by (model) (max_over_time(warmgate_roll_stopped[2m])) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The new version of {{ $labels.model }} did not start, and the old one serves on."

      - alert: WarmgateFileInvalid
        expr: min(warmgate_file_valid) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The file has a mistake, and the controller could not start with it again."

      - alert: WarmgateRevocationsStalled
        expr: max by (instance) (warmgate_revocations_stalled) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A revoked key may still work at {{ $labels.instance }}. Its log says why."

      - alert: WarmgateControllerDown
        expr: max(up{role="controller"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The controller does not answer. Gateways serve on, but no replica is replaced."

      - alert: WarmgateGatewayDown
        expr: min by (instance) (up{role="gateway"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The gateway {{ $labels.instance }} does not answer."

      - alert: WarmgateGatewayCutOff
        expr: max by (instance) (warmgate_peers_missing) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not reach all its peers, which costs cache hits."

      - alert: WarmgateStoreAway
        expr: min by (instance) (warmgate_store_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot use the store, and keeps usage until it is back. Its status page says why."

      - alert: WarmgateBudgetNearlyUsed
        expr: max by (tenant) (warmgate_budget_used_ratio) >= 0.8
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.tenant }} has used 80% of its cost_per_month."
