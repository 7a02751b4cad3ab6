# For `promtool test rules`. Samples are a minute apart, and the job "good" must never alert.
rule_files: [../../deploy/helm/pdtransfer/files/alerts.yaml]
tests:
  - name: one request in ten fails, against one in a hundred
    interval: 1m
    input_series:
      - {series: 'pdtransfer_proxy_requests_total{job="bad", status="200"}', values: 0+90x40}
      - {series: 'pdtransfer_proxy_requests_total{job="bad", status="503"}', values: 0+10x40}
      - {series: 'pdtransfer_proxy_requests_total{job="good", status="200"}', values: 0+90x40}
      - {series: 'pdtransfer_proxy_requests_total{job="good", status="502"}', values: 0+1x40}
      - {series: 'pdtransfer_proxy_requests_total{job="good", status="499"}', values: 0+9x40}
    alert_rule_test:
      - {alertname: PDTransferRequestsFailing, eval_time: 3m, exp_alerts: []}
      - alertname: PDTransferRequestsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: bad, severity: critical}
            exp_annotations: {summary: "Over 5% of requests get a 5xx, or end in an error event. A 503 means that no decoder is ready."}

  - name: one request in ten is refused, against one in a hundred
    interval: 1m
    input_series:
      - {series: 'pdtransfer_proxy_requests_total{job="bad", status="200"}', values: 0+90x40}
      - {series: 'pdtransfer_proxy_requests_total{job="bad", status="429"}', values: 0+10x40}
      - {series: 'pdtransfer_proxy_requests_total{job="good", status="200"}', values: 0+99x40}
      - {series: 'pdtransfer_proxy_requests_total{job="good", status="429"}', values: 0+1x40}
    alert_rule_test:
      - {alertname: PDTransferRequestsRefused, eval_time: 8m, exp_alerts: []}
      - alertname: PDTransferRequestsRefused
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: bad, severity: warning}
            exp_annotations: {summary: "Over 5% of requests get a 429. Add engines, or raise the limit that the refusals name."}

  - name: one stream breaks, against many that go on
    interval: 1m
    input_series:
      - {series: 'pdtransfer_proxy_resumes_total{job="bad", result="failed"}', values: 0x15 1x25}
      - {series: 'pdtransfer_proxy_resumes_total{job="good", result="failed"}', values: 0x40}
      - {series: 'pdtransfer_proxy_resumes_total{job="good", result="resumed"}', values: 0+9x40}
    alert_rule_test:
      - {alertname: PDTransferAnswersBroken, eval_time: 35m, exp_alerts: []}
      - alertname: PDTransferAnswersBroken
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: bad, severity: warning}
            exp_annotations: {summary: "Streams have lost their decoder, and could not go on. The proxy's log says why."}

  - name: a small model misses its targets beside a large one that meets them
    interval: 1m
    input_series:
      - {series: 'pdtransfer_proxy_answers_total{job="bad", model="a", result="within_target"}', values: 0+90x40}
      - {series: 'pdtransfer_proxy_answers_total{job="bad", model="a", result="late"}', values: 0+4x40}
      - {series: 'pdtransfer_proxy_answers_total{job="bad", model="a", result="refused"}', values: 0+4x40}
      - {series: 'pdtransfer_proxy_answers_total{job="bad", model="b", result="within_target"}', values: 0+900x40}
      - {series: 'pdtransfer_proxy_answers_total{job="bad", model="b", result="late"}', values: 0+9x40}
    alert_rule_test:
      - alertname: PDTransferTargetsMissed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: bad, model: a, severity: warning}
            exp_annotations: {summary: "Over 5% of the requests for a are late, refused or fail."}

  - name: skipped prefills neither hide failures nor count as them
    interval: 1m
    input_series:
      - {series: 'pdtransfer_proxy_prefills_total{job="bad", outcome="streamed"}', values: 0+80x40}
      - {series: 'pdtransfer_proxy_prefills_total{job="bad", outcome="failed"}', values: 0+8x40}
      - {series: 'pdtransfer_proxy_prefills_total{job="bad", outcome="unavailable"}', values: 0+8x40}
      - {series: 'pdtransfer_proxy_prefills_total{job="bad", outcome="skipped"}', values: 0+900x40}
      - {series: 'pdtransfer_proxy_prefills_total{job="bad", outcome="short"}', values: 0+900x40}
      - {series: 'pdtransfer_proxy_prefills_total{job="bad", outcome="cached"}', values: 0+900x40}
      - {series: 'pdtransfer_proxy_prefills_total{job="good", outcome="streamed"}', values: 0+80x40}
      - {series: 'pdtransfer_proxy_prefills_total{job="good", outcome="failed"}', values: 0+1x40}
      - {series: 'pdtransfer_proxy_prefills_total{job="good", outcome="skipped"}', values: 0+900x40}
    alert_rule_test:
      - alertname: PDTransferDecodersComputePrompts
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: bad, severity: warning}
            exp_annotations: {summary: "Over 10% of prefills fail or find no prefiller, so decoders compute them."}

  - name: an engine that stays away, and one that restarts
    interval: 1m
    input_series:
      - {series: 'pdtransfer_proxy_engine_ready{job="bad", engine="a"}', values: 0x40}
      - {series: 'pdtransfer_proxy_engine_ready{job="good", engine="b"}', values: 1x14 0x5 1x20}
    alert_rule_test:
      - alertname: PDTransferEngineNotReady
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: bad, engine: a, severity: warning}
            exp_annotations: {summary: "a is listed, and takes no requests."}

  - name: a breaker that keeps opening, and one that opens once
    interval: 1m
    input_series:
      - {series: 'pdtransfer_proxy_engine_breaker_open{job="bad", engine="a"}', values: 1 1 0 1 1 0 1 1 0 1 1}
      - {series: 'pdtransfer_proxy_engine_breaker_open{job="good", engine="b"}', values: 0x8 1 0}
    alert_rule_test:
      - alertname: PDTransferEngineTakenOut
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: bad, engine: a, severity: warning}
            exp_annotations: {summary: "a keeps failing, or is frozen."}

  - name: a pair whose series comes and goes, and then is gone
    interval: 1m
    input_series:
      - {series: 'pdtransfer_proxy_pair_breaker_open{job="bad", prefiller="a", decoder="b"}', values: 1 1 stale 1 1 stale 1 1 stale}
    alert_rule_test:
      - alertname: PDTransferPairTakenOut
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: bad, prefiller: a, decoder: b, severity: warning}
            exp_annotations: {summary: "Transfers from a to b keep failing. Run pdtransfer doctor on them."}
      - {alertname: PDTransferPairTakenOut, eval_time: 12m, exp_alerts: []}

  - name: canaries that keep failing, and one that fails once
    interval: 1m
    input_series:
      - {series: 'pdtransfer_proxy_canaries_total{job="bad", result="failed"}', values: 0+1x40}
      - {series: 'pdtransfer_proxy_canaries_total{job="good", result="failed"}', values: 0x17 1x20}
      - {series: 'pdtransfer_proxy_canaries_total{job="good", result="passed"}', values: 0+1x40}
    alert_rule_test:
      - alertname: PDTransferCanariesFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: bad, severity: warning}
            exp_annotations: {summary: "The proxy's canaries keep failing. Its log names the engines."}

  - name: the first bad checksum, and a later one
    interval: 1m
    input_series:
      - {series: 'pdtransfer_failures_total{job="bad", instance="a", cause="checksum"}', values: _x5 1x30 2x30}
      - {series: 'pdtransfer_failures_total{job="good", instance="b", cause="cancelled"}', values: 0+1x40}
    alert_rule_test:
      - alertname: PDTransferChecksumFailed
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: bad, instance: a, severity: warning}
            exp_annotations: {summary: "KV was damaged on its way to a, and was recomputed."}
      - {alertname: PDTransferChecksumFailed, eval_time: 30m, exp_alerts: []}
      - alertname: PDTransferChecksumFailed
        eval_time: 40m
        exp_alerts:
          - exp_labels: {job: bad, instance: a, severity: warning}
            exp_annotations: {summary: "KV was damaged on its way to a, and was recomputed."}
      - {alertname: PDTransferChecksumFailed, eval_time: 60m, exp_alerts: []}

  - name: a pool that stays full
    interval: 1m
    input_series:
      - {series: 'pdtransfer_failures_total{job="bad", instance="a", cause="full"}', values: 0+2x40}
      - {series: 'pdtransfer_failures_total{job="good", instance="b", cause="cancelled"}', values: 0+2x40}
    alert_rule_test:
      - alertname: PDTransferPoolFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: bad, instance: a, severity: warning}
            exp_annotations: {summary: "Transfers of a find no room. Raise pd_buffer_size, or add decoders."}

  - name: a cache server that stays away, and one that restarts
    interval: 1m
    input_series:
      - {series: 'pdtransfer_cache_up{job="bad", instance="a"}', values: 0x40}
      - {series: 'pdtransfer_cache_up{job="good", instance="b"}', values: 1x16 0x4 1x20}
    alert_rule_test:
      - alertname: PDTransferCacheUnreachable
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: bad, instance: a, severity: warning}
            exp_annotations: {summary: "a gets no answer from its cache server."}

  - name: a remote store that stays away, and one that restarts
    interval: 1m
    input_series:
      - {series: 'pdtransfer_cache_remote_up{job="bad", instance="a"}', values: 0x40}
      - {series: 'pdtransfer_cache_remote_up{job="good", instance="b"}', values: 1x16 0x4 1x20}
    alert_rule_test:
      - alertname: PDTransferRemoteTierDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: bad, severity: warning}
            exp_annotations: {summary: "A cache server gets no answer from Mooncake Store."}

  - name: a failing disk, as its server and an engine show it
    interval: 1m
    input_series:
      - {series: 'pdtransfer_cache_errors_total{job="bad", instance="a", tier="disk"}', values: 0+3x40}
      - {series: 'pdtransfer_cache_errors_total{job="bad", instance="b", tier="disk"}', values: 0+3x40}
      - {series: 'pdtransfer_cache_errors_total{job="bad", instance="a", tier="ram"}', values: 4x40}
    alert_rule_test:
      - alertname: PDTransferCacheErrors
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: bad, tier: disk, severity: warning}
            exp_annotations: {summary: "The cache's disk tier keeps finding damaged chunks, or failing to write."}
