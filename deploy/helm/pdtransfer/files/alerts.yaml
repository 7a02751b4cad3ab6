# A Prometheus rule file. The chart narrows each matcher on `job` to its own release.
groups:
  - name: pdtransfer-proxy
    rules:
      - alert: PDTransferRequestsFailing
        expr: |
          sum by (namespace, job) (rate(pdtransfer_proxy_requests_total{job=~".+", status=~"5.."}[5m]))
            / sum by (namespace, job) (rate(pdtransfer_proxy_requests_total{job=~".+"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of requests get a 5xx, or end in an error event. A 503 means that no decoder is ready.

      - alert: PDTransferRequestsRefused
        expr: |
          sum by (namespace, job) (rate(pdtransfer_proxy_requests_total{job=~".+", status="429"}[5m]))
            / sum by (namespace, job) (rate(pdtransfer_proxy_requests_total{job=~".+"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of requests get a 429. Add engines, or raise the limit that the refusals name.

      - alert: PDTransferAnswersBroken
        expr: |
          sum by (namespace, job) (increase(pdtransfer_proxy_resumes_total{job=~".+", result="failed"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Streams have lost their decoder, and could not go on. The proxy's log says why.

      - alert: PDTransferTargetsMissed
        expr: |
          sum by (namespace, job, model) (rate(pdtransfer_proxy_answers_total{job=~".+", result!="within_target"}[5m]))
            / sum by (namespace, job, model) (rate(pdtransfer_proxy_answers_total{job=~".+"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the requests for {{ $labels.model }} are late, refused or fail."

      - alert: PDTransferDecodersComputePrompts
        expr: |
          sum by (namespace, job) (rate(pdtransfer_proxy_prefills_total{job=~".+", outcome=~"failed|unavailable"}[5m]))
            / sum by (namespace, job) (rate(pdtransfer_proxy_prefills_total{job=~".+", outcome!~"skipped|short|cached"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 10% of prefills fail or find no prefiller, so decoders compute them.

      - alert: PDTransferEngineNotReady
        expr: min by (namespace, job, engine) (pdtransfer_proxy_engine_ready{job=~".+"}) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.engine }} is listed, and takes no requests."

      # max_over_time bridges a breaker that closes and soon opens again.
      - alert: PDTransferEngineTakenOut
        expr: max by (namespace, job, engine) (max_over_time(pdtransfer_proxy_engine_breaker_open{job=~".+"}[2m])) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.engine }} keeps failing, or is frozen."

      - alert: PDTransferPairTakenOut
        expr: max by (namespace, job, prefiller, decoder) (max_over_time(pdtransfer_proxy_pair_breaker_open{job=~".+"}[2m])) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Transfers from {{ $labels.prefiller }} to {{ $labels.decoder }} keep failing. Run pdtransfer doctor on them."

      - alert: PDTransferCanariesFailing
        expr: sum by (namespace, job) (rate(pdtransfer_proxy_canaries_total{job=~".+", result="failed"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The proxy's canaries keep failing. Its log names the engines.

  - name: pdtransfer-engines
    rules:
      # A cause has no series until its first failure, which `increase` therefore misses.
      - alert: PDTransferChecksumFailed
        expr: |
          sum by (namespace, job, instance) (
            increase(pdtransfer_failures_total{job=~".+", cause="checksum"}[15m]) > 0
            or pdtransfer_failures_total{job=~".+", cause="checksum"}
              unless last_over_time(pdtransfer_failures_total{job=~".+", cause="checksum"}[1h] offset 15m)
          )
        labels: {severity: warning}
        annotations:
          summary: "KV was damaged on its way to {{ $labels.instance }}, and was recomputed."

      - alert: PDTransferPoolFull
        expr: sum by (namespace, job, instance) (rate(pdtransfer_failures_total{job=~".+", cause=~"full|too_large"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Transfers of {{ $labels.instance }} find no room. Raise pd_buffer_size, or add decoders."

      - alert: PDTransferCacheUnreachable
        expr: min by (namespace, job, instance) (pdtransfer_cache_up{job=~".+"}) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} gets no answer from its cache server."

      # Engines repeat their server's figures, so these are not summed.
      - alert: PDTransferRemoteTierDown
        expr: min by (namespace, job) (pdtransfer_cache_remote_up{job=~".+"}) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A cache server gets no answer from Mooncake Store."

      - alert: PDTransferCacheErrors
        expr: max by (namespace, job, tier) (rate(pdtransfer_cache_errors_total{job=~".+"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The cache's {{ $labels.tier }} tier keeps finding damaged chunks, or failing to write."
