# For `promtool test rules`. The server "well" must never raise an alert.
rule_files: [alerts.yaml]
tests:
  - name: a server that stops answering, after a short restart that raises nothing
    interval: 1m
    input_series:
      - {series: 'up{job="mixwell", instance="ill"}', values: "1 0 0 1x6 0x10"}
      - {series: 'up{job="mixwell", instance="well"}', values: "1x20"}
    promql_expr_test:
      - {expr: 'count(ALERTS{alertstate="firing"})', eval_time: 2m, exp_samples: []}
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 16m
        exp_samples:
          - {labels: '{alertname="MixwellDown", instance="ill"}', value: 1}

  - name: a server that has vanished
    interval: 1m
    input_series:
      - {series: 'up{job="other"}', values: "1x10"}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="MixwellDown"}', value: 1}

  - name: a first error raises an alert, which ends, and so does a second
    interval: 1m
    input_series:
      - {series: 'up{job="mixwell", instance="ill"}', values: "1x60"}
      - {series: 'mixwell_rpc_errors_total{job="mixwell", instance="ill", code="INTERNAL"}', values: "_x5 1x40 2x10"}
      - {series: 'mixwell_rpc_errors_total{job="mixwell", instance="well", code="NOT_FOUND"}', values: "0+1x60"}
      - {series: 'mixwell_state_errors_total{job="mixwell", instance="ill", cause="write"}', values: "_x5 1x40 2x10"}
      - {series: 'mixwell_state_errors_total{job="mixwell", instance="well", cause="write"}', values: "0x60"}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 7m
        exp_samples: &errors
          - {labels: '{alertname="MixwellInternalErrors", instance="ill"}', value: 1}
          - {labels: '{alertname="MixwellStateErrors", instance="ill"}', value: 1}
      - {expr: count(ALERTS), eval_time: 40m, exp_samples: []}
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 50m
        exp_samples: *errors

  - name: each threshold, from both sides
    interval: 1m
    input_series:
      - {series: 'up{job="mixwell", instance="ill"}', values: "1x30"}
      - {series: 'process_start_time_seconds{job="mixwell", instance="ill"}', values: "1x5 2x5 3x5 4x12"}
      - {series: 'process_start_time_seconds{job="mixwell", instance="well"}', values: "1x5 2x5 3x18"}
      - {series: 'mixwell_state_disk_bytes{job="mixwell", instance="ill", state="free"}', values: "9x30"}
      - {series: 'mixwell_state_disk_bytes{job="mixwell", instance="ill", state="total"}', values: "100x30"}
      - {series: 'mixwell_state_disk_bytes{job="mixwell", instance="well", state="free"}', values: "11x30"}
      - {series: 'mixwell_state_disk_bytes{job="mixwell", instance="well", state="total"}', values: "100x30"}
      - {series: 'mixwell_device_memory_bytes{job="mixwell", instance="ill", state="free"}', values: "4x30"}
      - {series: 'mixwell_device_memory_bytes{job="mixwell", instance="ill", state="total"}', values: "100x30"}
      - {series: 'mixwell_device_memory_bytes{job="mixwell", instance="well", state="free"}', values: "6x30"}
      - {series: 'mixwell_device_memory_bytes{job="mixwell", instance="well", state="total"}', values: "100x30"}
      - {series: 'mixwell_rpc_calls_total{job="mixwell", instance="ill", method="FitGmm"}', values: "0+100x30"}
      - {series: 'mixwell_rpc_calls_total{job="mixwell", instance="well", method="FitGmm"}', values: "0+100x30"}
      - {series: 'mixwell_rpc_errors_total{job="mixwell", instance="ill", method="FitGmm", code="RESOURCE_EXHAUSTED"}', values: "0+6x30"}
      - {series: 'mixwell_rpc_errors_total{job="mixwell", instance="well", method="FitGmm", code="RESOURCE_EXHAUSTED"}', values: "0+4x30"}
      - {series: 'mixwell_rpc_errors_total{job="mixwell", instance="ill", method="FitGmm", code="UNAUTHENTICATED"}', values: "0+15x30"}
      - {series: 'mixwell_rpc_errors_total{job="mixwell", instance="well", method="FitGmm", code="UNAUTHENTICATED"}', values: "0+9x30"}
      - {series: 'mixwell_unfinished_jobs{job="mixwell", instance="ill"}', values: "2x30"}
      - {series: 'mixwell_unfinished_jobs{job="mixwell", instance="well"}', values: "2x30"}
      - {series: 'mixwell_unfinished_jobs{job="mixwell", instance="idle"}', values: "0x30"}
      - {series: 'mixwell_em_rows_total{job="mixwell", instance="ill"}', values: "7x30"}
      - {series: 'mixwell_em_rows_total{job="mixwell", instance="well"}', values: "0+1000x30"}
      - {series: 'mixwell_em_rows_total{job="mixwell", instance="idle"}', values: "7x30"}
      - {series: 'mixwell_unfinished_jobs{job="mixwell", instance="sampling"}', values: "1x30"}
      - {series: 'mixwell_em_rows_total{job="mixwell", instance="sampling"}', values: "7x30"}
      - {series: 'mixwell_batch_launches_total{job="mixwell", instance="sampling"}', values: "0+50x30"}
      - {series: 'mixwell_batch_launches_total{job="mixwell", instance="ill"}', values: "9x30"}
      - {series: 'mixwell_credentials_stale{job="mixwell", instance="ill"}', values: "1x30"}
      - {series: 'mixwell_credentials_stale{job="mixwell", instance="well"}', values: "0x30"}
    promql_expr_test:
      - {expr: 'count(ALERTS{alertstate="firing"})', eval_time: 1m, exp_samples: []}
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="MixwellRestarting", instance="ill"}', value: 1}
          - {labels: '{alertname="MixwellStateDiskLow", instance="ill"}', value: 1}
          - {labels: '{alertname="MixwellDeviceMemoryLow", instance="ill"}', value: 1}
          - {labels: '{alertname="MixwellRefusingWork", instance="ill"}', value: 1}
          - {labels: '{alertname="MixwellRefusedTokens", instance="ill"}', value: 1}
          - {labels: '{alertname="MixwellJobsStalled", instance="ill"}', value: 1}
          - {labels: '{alertname="MixwellCredentialsStale", instance="ill"}', value: 1}
