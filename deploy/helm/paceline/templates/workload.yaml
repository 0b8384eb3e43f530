{{- $grouped := gt (int .Values.nodes) 1 }}
{{- include "paceline.check" . }}
apiVersion: {{ ternary "leaderworkerset.x-k8s.io/v1" "apps/v1" $grouped }}
kind: {{ ternary "LeaderWorkerSet" "Deployment" $grouped }}
metadata:
  {{- include "paceline.metadata" (list . "" dict) | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  {{- if $grouped }}
  # The leader cannot become ready until its followers have joined.
  startupPolicy: LeaderCreated
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{ toJson .Values.rollout }}
  leaderWorkerTemplate:
    size: {{ int .Values.nodes }}
    # Recreating the group would drop the streams that the leader holds while a follower returns.
    restartPolicy: None
    leaderTemplate:
      {{- include "paceline.pod" (list . "leader") | nindent 6 }}
    workerTemplate:
      {{- include "paceline.pod" (list . "follower") | nindent 6 }}
  {{- else }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{ toJson .Values.rollout }}
  selector:
    matchLabels:
      {{- include "paceline.leaders" . | nindent 6 }}
  template:
    {{- include "paceline.pod" (list . "leader") | nindent 4 }}
  {{- end }}
