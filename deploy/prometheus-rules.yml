# Alerts for a Prometheus that scrapes pgveil's console as the job "pgveil". Name this file in `rule_files`.
groups:
  - name: pgveil
    rules:
      - alert: PgveilDown
        expr: pgveil_up == 0 or up{job="pgveil"} == 0
        for: 1m
        annotations:
          summary: pgveil cannot answer. pgveil_fault, pgveil_source_up and its log say why.
      - alert: PgveilWorkerSilent
        expr: pgveil_worker_up == 0
        for: 2m
        annotations:
          summary: Worker {{ $labels.worker }} is stuck, or cannot start.
      - alert: PgveilQueueing
        expr: sum by (instance, pool) (pgveil_pool_waiting) > 0
        for: 5m
        annotations:
          summary: Calls wait for the {{ $labels.pool }} pool, or for a locked table.
      - alert: PgveilLedgerDamaged
        expr: pgveil_alerts{kind="ledger_check"} > 0
        annotations:
          summary: The ledger fails its check. The console names the row, and says what to do.
      - alert: PgveilFailing
        expr: sum by (instance) (increase(pgveil_errors_total{sqlstate=~"58000|XX000"}[10m])) > 5
        annotations:
          summary: Statements fail for a fault in the source or in pgveil.
      - alert: PgveilRefusingConnections
        expr: sum by (instance) (increase(pgveil_logins_total{outcome="connections"}[10m])) > 0
        annotations:
          summary: Analysts are turned away at a limit on connections.
      - alert: PgveilNeedsItsSteward
        expr: max by (kind) (pgveil_alerts{kind!="ledger_check"}) > 0
        annotations:
          summary: The console shows an alert of kind {{ $labels.kind }}.
