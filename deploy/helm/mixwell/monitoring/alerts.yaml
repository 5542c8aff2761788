# A counter with labels appears at its first event, already at 1, and increase() misses that event.
# The `unless ... offset` terms catch it.
groups:
  - name: mixwell
    rules:
      - alert: MixwellDown
        expr: up{job="mixwell"} == 0 or absent(up{job="mixwell"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The server does not answer. Its last log line says why it stopped.
      - alert: MixwellRestarting
        expr: changes(process_start_time_seconds{job="mixwell"}[30m]) >= 3
        labels: {severity: critical}
        annotations:
          summary: The server keeps restarting. Exit status 70 is a device fault, and 137 is usually memory.
      - alert: MixwellStateErrors
        expr: >
          increase(mixwell_state_errors_total{job="mixwell"}[15m]) > 0
          or (mixwell_state_errors_total{job="mixwell"} > 0 unless mixwell_state_errors_total{job="mixwell"} offset 15m)
        labels: {severity: critical}
        annotations:
          summary: State could not be written, or a file is damaged. Check the volume.
      - alert: MixwellStateDiskLow
        expr: >
          mixwell_state_disk_bytes{job="mixwell", state="free"}
          / ignoring(state) mixwell_state_disk_bytes{job="mixwell", state="total"} < 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Under 10% of the state volume is free. Grow it, delete resources, or set --ttl.
      - alert: MixwellDeviceMemoryLow
        expr: >
          mixwell_device_memory_bytes{job="mixwell", state="free"}
          / ignoring(state) mixwell_device_memory_bytes{job="mixwell", state="total"} < 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Under 5% of device memory is free, so large work is refused.
      - alert: MixwellInternalErrors
        expr: >
          increase(mixwell_rpc_errors_total{job="mixwell", code="INTERNAL"}[15m]) > 0
          or (mixwell_rpc_errors_total{job="mixwell", code="INTERNAL"} unless mixwell_rpc_errors_total{job="mixwell"} offset 15m)
        labels: {severity: warning}
        annotations:
          summary: A call met a fault in the server. The log has its traceback.
      - alert: MixwellRefusingWork
        expr: >
          sum without(method, code) (rate(mixwell_rpc_errors_total{job="mixwell", code="RESOURCE_EXHAUSTED"}[5m]))
          / sum without(method) (rate(mixwell_rpc_calls_total{job="mixwell"}[5m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of calls are refused for memory, queue space or a limit.
      - alert: MixwellJobsStalled
        expr: >-
          mixwell_unfinished_jobs{job="mixwell"} > 0
          unless rate(mixwell_em_rows_total{job="mixwell"}[5m]) > 0
          unless rate(mixwell_batch_launches_total{job="mixwell"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Jobs are waiting, and no fit is advancing.
      - alert: MixwellRefusedTokens
        expr: sum without(method, code) (rate(mixwell_rpc_errors_total{job="mixwell", code="UNAUTHENTICATED"}[5m])) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Calls keep arriving with no valid token. The log has their addresses.
      - alert: MixwellCredentialsStale
        expr: mixwell_credentials_stale{job="mixwell"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A changed token or TLS file cannot be used, so the previous credentials still work.
