# Example Prometheus rules. docs/monitoring.md has the scrape jobs and what to do about each alert.
# Every replica reports the whole market, so those rules take the max over replicas.
groups:
  - name: memtrade-broker
    rules:
      - alert: MemtradeBrokerDown
        expr: up{job="memtrade-broker"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The broker at {{ $labels.instance }} cannot be scraped."

      - alert: MemtradeMarketDown
        expr: absent(memtrade_broker_database_up == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No broker can read the database, so no lease starts or renews.

      - alert: MemtradeLedgerUnbalanced
        expr: max(abs(memtrade_broker_ledger_sum_usd) + abs(memtrade_broker_ledger_drift_usd)) > 0
        labels: {severity: critical}
        annotations:
          summary: "The books are out by ${{ $value }}."

      - alert: MemtradeUpkeepLate
        expr: max(memtrade_broker_upkeep_lag_seconds) > 30
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Renewals and expiries are {{ $value | humanizeDuration }} late."

      - alert: MemtradeServerErrors
        expr: |
          sum(rate(memtrade_broker_requests_total{status=~"5.."}[5m]))
            / sum(rate(memtrade_broker_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail."

      - alert: MemtradeHeartbeatsSlow
        expr: |
          histogram_quantile(0.99, sum by (le) (rate(
            memtrade_broker_request_duration_seconds_bucket{route=~".*/heartbeat"}[5m]
          ))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The slowest 1% of heartbeats take {{ $value | humanizeDuration }} or more."

      - alert: MemtradeRateLimited
        expr: sum(rate(memtrade_broker_requests_total{status="429"}[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A caller keeps exceeding its rate limit. The broker's log names it.

      - alert: MemtradeProducersVanishing
        expr: |
          max by (zone) (memtrade_broker_producers{state="lost"})
            - max by (zone) (memtrade_broker_producers{state="lost"} offset 10m)
            > 1 + 0.1 * max by (zone) (memtrade_broker_producers{state="active"} offset 10m)
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} producers in {{ $labels.zone }} fell silent within 10 minutes."

      - alert: MemtradeLeasesWaiting
        expr: max(memtrade_broker_queue_wait_seconds) > 900
        labels: {severity: warning}
        annotations:
          summary: "A lease has waited {{ $value | humanizeDuration }} for slabs."

      - alert: MemtradeSpotFeedFailing
        expr: max by (zone) (memtrade_broker_spot_failing) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.zone }} is priced against an old spot price."

      - alert: MemtradeCertificateExpiring
        expr: memtrade_broker_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: "The certificate of {{ $labels.instance }} expires within 14 days."

  - name: memtrade-machines
    rules:
      - alert: MemtradeProducerCutOff
        expr: memtrade_producer_broker_up == 0 or memtrade_producer_slabd_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot lend."

      - alert: MemtradeGatewayCutOff
        expr: memtrade_gateway_broker_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The gateway at {{ $labels.instance }} cannot follow its lease."

      - alert: MemtradeValuesAltered
        expr: increase(memtrade_gateway_integrity_failures_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "A producer gave altered values to {{ $labels.instance }}."
