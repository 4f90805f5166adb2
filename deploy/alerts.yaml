groups:
  - name: kvplug
    rules:
      - alert: KVPlugDown
        expr: up{job="kvplug"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "kvplug on {{ $labels.instance }} does not answer, so its engines compute everything."
      - alert: KVPlugTierDown
        expr: kvplug_tier_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Tier {{ $labels.tier }} on {{ $labels.instance }} is failing. Run kvplug doctor."
      - alert: KVPlugDamagedChunks
        expr: increase(kvplug_tier_damaged_chunks_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Tier {{ $labels.tier }} on {{ $labels.instance }} returned damaged chunks. Run kvplug verify."
      - alert: KVPlugDroppingWrites
        expr: rate(kvplug_tier_dropped_chunks_total[15m]) > 0.2 * rate(kvplug_tier_stored_chunks_total[15m])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Tier {{ $labels.tier }} on {{ $labels.instance }} is too small or too slow for what is stored."
      - alert: KVPlugTooSmall
        expr: >
          sum by (instance) (rate(kvplug_missed_tokens_total{cause=~"evicted|no_room"}[30m]))
          > 0.2 * sum by (instance) (rate(kvplug_asked_tokens_total[30m]))
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "On {{ $labels.instance }}, more room would save a fifth of all tokens. Size it with kvplug simulate."
      - alert: KVPlugRanksMissing
        expr: kvplug_missing_ranks > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "An engine on {{ $labels.instance }} lacks some of the ranks that belong on this host, so its lookups miss."
      - alert: KVPlugRefusingClients
        expr: increase(kvplug_refused_clients_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "kvplug on {{ $labels.instance }} cannot serve some clients. Its log says why."
      - alert: KVPlugNoClients
        expr: kvplug_clients == 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "No engine uses kvplug on {{ $labels.instance }}. If engines run there, read their logs."
      - alert: KVPlugEngineErrors
        expr: rate(vllm:kvplug_errors_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The engine at {{ $labels.instance }} computes what it could load, since kvplug fails there. Read its log."
