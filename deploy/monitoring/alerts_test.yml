# promtool test rules deploy/monitoring/alerts_test.yml
# In each test the replica `bad` must fire, though not before its time, and the others never.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="llm/paceline",instance="bad"}', values: 1 0x5}
      - {series: 'up{job="llm/paceline",instance="blip"}', values: 1 1 1 0 1 1}
      - {series: 'up{job="other",instance="other"}', values: 0x5}
    alert_rule_test:
      - {alertname: PacelineDown, eval_time: 2m}
      - alertname: PacelineDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: llm/paceline, instance: bad}
            exp_annotations:
              summary: The server does not answer scrapes.
              runbook: docs/monitoring.md#pacelinedown

  - interval: 1m
    input_series:
      - {series: 'paceline:ready{instance="bad"}', values: 0x20}
      - {series: 'paceline:ready{instance="slow-to-load"}', values: 0x12 1x8}
    alert_rule_test:
      - {alertname: PacelineNotReady, eval_time: 14m}
      - alertname: PacelineNotReady
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations:
              summary: The ranks have been loading or restarting for 15 minutes.
              runbook: docs/monitoring.md#pacelinenotready

  - interval: 1m
    input_series:
      - {series: 'paceline:restarts_total{instance="bad",cause="died"}', values: 0x4 1x20}
      - {series: 'paceline:restarts_total{instance="bad",cause="stalled"}', values: 0x25}
      - {series: 'paceline:restarts_total{instance="new-server",cause="died"}', values: 3 3 0x23}
    alert_rule_test:
      - {alertname: PacelineRestarted, eval_time: 4m}
      - alertname: PacelineRestarted
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, cause: died}
            exp_annotations:
              summary: The ranks were restarted (died).
              runbook: docs/monitoring.md#pacelinerestarted
      - {alertname: PacelineRestarted, eval_time: 16m}

  - interval: 1m
    input_series:
      - {series: 'paceline:restarts_total{instance="bad",cause="died"}', values: 0x10 1 2 3 3 3}
      - {series: 'paceline:restarts_total{instance="bad",cause="stalled"}', values: 0x13 1 2}
      - {series: 'paceline:restarts_total{instance="once",cause="died"}', values: 0x10 1x4}
    alert_rule_test:
      - {alertname: PacelineRestartLoop, eval_time: 14m}
      - alertname: PacelineRestartLoop
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations:
              summary: The ranks were restarted 5 times in 10 minutes.
              runbook: docs/monitoring.md#pacelinerestartloop

  - interval: 1m
    input_series:
      - {series: 'paceline:ready{instance="bad"}', values: 1x15}
      - {series: 'vllm:request_success_total{instance="bad",finished_reason="stop"}', values: 0+90x15}
      - {series: 'vllm:request_success_total{instance="bad",finished_reason="error"}', values: 0+10x15}
      - {series: 'vllm:num_preemptions_total{instance="bad"}', values: 0+20x15}
      - {series: 'paceline:ready{instance="good"}', values: 1x15}
      - {series: 'vllm:request_success_total{instance="good",finished_reason="abort"}', values: 0+500x15}
      - {series: 'vllm:request_success_total{instance="good",finished_reason="error"}', values: 0+1x15}
      - {series: 'vllm:num_preemptions_total{instance="good"}', values: 0+20x15}
      - {series: 'paceline:ready{instance="idle"}', values: 1x15}
      - {series: 'vllm:request_success_total{instance="idle",finished_reason="error"}', values: 7x15}
      - {series: 'vllm:num_preemptions_total{instance="idle"}', values: 7x15}
      - {series: 'vllm:request_success_total{instance="vllm",finished_reason="error"}', values: 0+9x15}
      - {series: 'vllm:num_preemptions_total{instance="vllm"}', values: 0+20x15}
    alert_rule_test:
      - {alertname: PacelineErrors, eval_time: 5m}
      - alertname: PacelineErrors
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: 10% of replies end in an error.
              runbook: docs/monitoring.md#pacelineerrors
      - {alertname: PacelinePreempting, eval_time: 10m}
      - alertname: PacelinePreempting
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: There is more than one preemption for every 10 replies.
              runbook: docs/monitoring.md#pacelinepreempting

  - interval: 1m
    input_series:
      - {series: 'paceline:ready{instance="bad"}', values: 1x10}
      - {series: 'vllm:admission_rejections_total{instance="bad",reason="overloaded"}', values: 0+5x10}
      - {series: 'paceline:ready{instance="burst"}', values: 1x10}
      - {series: 'vllm:admission_rejections_total{instance="burst",reason="overloaded"}', values: 0 0 90x8}
      - {series: 'vllm:admission_rejections_total{instance="burst",reason="invalid"}', values: 0+5x10}
      - {series: 'vllm:admission_rejections_total{instance="vllm",reason="overloaded"}', values: 0+5x10}
    alert_rule_test:
      - {alertname: PacelineOverloaded, eval_time: 5m}
      - alertname: PacelineOverloaded
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, reason: overloaded}
            exp_annotations:
              summary: The queue is full, and requests are being refused.
              runbook: docs/monitoring.md#pacelineoverloaded

  - interval: 1m
    input_series:
      - {series: 'paceline:ready{instance="bad"}', values: 1x15}
      - {series: 'vllm:time_to_first_token_seconds_bucket{instance="bad",le="10"}', values: 0+90x15}
      - {series: 'vllm:time_to_first_token_seconds_bucket{instance="bad",le="20"}', values: 0+100x15}
      - {series: 'vllm:time_to_first_token_seconds_bucket{instance="bad",le="+Inf"}', values: 0+100x15}
      - {series: 'paceline:ready{instance="good"}', values: 1x15}
      - {series: 'vllm:time_to_first_token_seconds_bucket{instance="good",le="10"}', values: 0+98x15}
      - {series: 'vllm:time_to_first_token_seconds_bucket{instance="good",le="20"}', values: 0+100x15}
      - {series: 'vllm:time_to_first_token_seconds_bucket{instance="good",le="+Inf"}', values: 0+100x15}
    alert_rule_test:
      - {alertname: PacelineSlowFirstToken, eval_time: 10m}
      - alertname: PacelineSlowFirstToken
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: One request in 20 waits over 10 seconds for its first token.
              runbook: docs/monitoring.md#pacelineslowfirsttoken

  - interval: 1m
    input_series:
      - {series: 'paceline:expert_choices_total{instance="bad",rank="0"}', values: 0+900x35}
      - {series: 'paceline:expert_choices_total{instance="bad",rank="1"}', values: 0+100x35}
      - {series: 'paceline:expert_choices_total{instance="good",rank="0"}', values: 0+600x35}
      - {series: 'paceline:expert_choices_total{instance="good",rank="1"}', values: 0+400x35}
      - {series: 'paceline:expert_choices_total{instance="dense",rank="0"}', values: 0x35}
    alert_rule_test:
      - {alertname: PacelineExpertImbalance, eval_time: 30m}
      - alertname: PacelineExpertImbalance
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: info, instance: bad}
            exp_annotations:
              summary: One rank's experts get 1.8 times the mean load.
              runbook: docs/monitoring.md#pacelineexpertimbalance

  - interval: 1m
    input_series:
      - {series: 'paceline:frontends_lost_total{instance="bad"}', values: 0x4 1x20}
      - {series: 'paceline:frontends_lost_total{instance="new-server"}', values: 3 3 0x23}
    alert_rule_test:
      - {alertname: PacelineFrontendLost, eval_time: 4m}
      - alertname: PacelineFrontendLost
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: A frontend was lost, and its connections with it.
              runbook: docs/monitoring.md#pacelinefrontendlost
      - {alertname: PacelineFrontendLost, eval_time: 16m}

  - interval: 1m
    input_series:
      - {series: 'paceline:frontend_cpu_seconds_total{instance="bad",frontend="0"}', values: 0+6x20}
      - {series: 'paceline:frontend_cpu_seconds_total{instance="bad",frontend="1"}', values: 0+58x20}
      - {series: 'paceline:frontend_cpu_seconds_total{instance="even",frontend="0"}', values: 0+32x20}
      - {series: 'paceline:frontend_cpu_seconds_total{instance="even",frontend="1"}', values: 0+32x20}
    alert_rule_test:
      - {alertname: PacelineFrontendBusy, eval_time: 10m}
      - alertname: PacelineFrontendBusy
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: A frontend uses a whole core, so it may be holding replies back.
              runbook: docs/monitoring.md#pacelinefrontendbusy
