# Each rule is one measurement and then one threshold, so that the tests can run the measurement
# against a healthy cluster. All fire for one replica, and keep its labels.
# `and on (job, instance) paceline:ready` leaves out vLLM servers, which export the same names.
groups:
  - name: paceline
    rules:
      - alert: PacelineDown
        expr: up{job=~".*paceline.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The server does not answer scrapes.
          runbook: docs/monitoring.md#pacelinedown

      - alert: PacelineNotReady
        expr: paceline:ready == 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: The ranks have been loading or restarting for 15 minutes.
          runbook: docs/monitoring.md#pacelinenotready

      - alert: PacelineRestarted
        expr: increase(paceline:restarts_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The ranks were restarted ({{ $labels.cause }}).
          runbook: docs/monitoring.md#pacelinerestarted

      - alert: PacelineRestartLoop
        expr: round(sum without (cause) (increase(paceline:restarts_total[10m]))) >= 5
        labels: {severity: critical}
        annotations:
          summary: The ranks were restarted {{ $value }} times in 10 minutes.
          runbook: docs/monitoring.md#pacelinerestartloop

      - alert: PacelineFrontendLost
        expr: increase(paceline:frontends_lost_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A frontend was lost, and its connections with it.
          runbook: docs/monitoring.md#pacelinefrontendlost

      - alert: PacelineFrontendBusy
        expr: max without (frontend) (rate(paceline:frontend_cpu_seconds_total[5m])) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A frontend uses a whole core, so it may be holding replies back.
          runbook: docs/monitoring.md#pacelinefrontendbusy

      - alert: PacelineErrors
        expr: >-
          (sum without (finished_reason) (rate(vllm:request_success_total{finished_reason="error"}[5m]))
          / sum without (finished_reason) (rate(vllm:request_success_total[5m]))
          and on (job, instance) paceline:ready)
          > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of replies end in an error."
          runbook: docs/monitoring.md#pacelineerrors

      - alert: PacelineOverloaded
        expr: >-
          (rate(vllm:admission_rejections_total{reason="overloaded"}[2m])
          and on (job, instance) paceline:ready)
          > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The queue is full, and requests are being refused.
          runbook: docs/monitoring.md#pacelineoverloaded

      - alert: PacelineSlowFirstToken
        expr: >-
          (histogram_quantile(0.95, rate(vllm:time_to_first_token_seconds_bucket[5m]))
          and on (job, instance) paceline:ready)
          > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in 20 waits over 10 seconds for its first token.
          runbook: docs/monitoring.md#pacelineslowfirsttoken

      - alert: PacelinePreempting
        expr: >-
          (rate(vllm:num_preemptions_total[5m])
          / sum without (finished_reason) (rate(vllm:request_success_total[5m]))
          and on (job, instance) paceline:ready)
          > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: There is more than one preemption for every 10 replies.
          runbook: docs/monitoring.md#pacelinepreempting

      - alert: PacelineExpertImbalance
        expr: >-
          max without (rank) (rate(paceline:expert_choices_total[10m]))
          / avg without (rank) (rate(paceline:expert_choices_total[10m]))
          > 1.5
        for: 30m
        labels: {severity: info}
        annotations:
          summary: One rank's experts get {{ $value | humanize }} times the mean load.
          runbook: docs/monitoring.md#pacelineexpertimbalance
