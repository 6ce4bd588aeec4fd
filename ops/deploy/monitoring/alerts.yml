groups:
  - name: sdtriton
    rules:
      - alert: SdtritonDown
        expr: absent(sdtriton_backlog_seconds) or up{job="sdtriton"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A server doesn't answer. See its log, and run `ops doctor`.

      - alert: SdtritonRefusing
        expr: sum(rate(sdtriton_requests_total{outcome="refused"}[5m])) / sum(rate(sdtriton_requests_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests are refused. Run `ops tune`, or add a replica."

      - alert: SdtritonFailing
        expr: >-
          sum by (instance) (rate(sdtriton_requests_total{outcome="failed"}[5m]))
          / sum by (instance) (rate(sdtriton_requests_total{outcome=~"done|failed"}[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the accepted requests fail on {{ $labels.instance }}. See its log."

      - alert: SdtritonStuck
        expr: >-
          max by (instance) (min_over_time(sdtriton_queued_requests[10m])) > 0
          unless sum by (instance) (increase(sdtriton_unet_calls_total[10m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} holds requests, and has ended no step for ten minutes. Restart it."

      - alert: SdtritonRestarting
        # A restart closes the metrics port, so it shows only against an earlier reading.
        expr: sdtriton_restarts_total > min_over_time(sdtriton_restarts_total[30m])
        labels: {severity: warning}
        annotations:
          summary: "A process died on {{ $labels.instance }}. Check for memory (dmesg)."

      - alert: SdtritonOutOfMemory
        expr: sum by (instance, graph) (increase(sdtriton_out_of_memory_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.graph }} ran out of memory on {{ $labels.instance }}. Lower --max-size or --max-batch."
