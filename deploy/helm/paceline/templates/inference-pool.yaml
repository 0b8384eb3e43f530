{{- with .Values.inferencePool }}
{{- if .enabled }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  {{- include "paceline.metadata" (list $ "" dict) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "paceline.leaders" $ | nindent 6 }}
  targetPorts: [{number: 8000}]
  endpointPickerRef:
    name: {{ required "inferencePool needs inferencePool.picker, a Service's name" .picker | quote }}
    port: {number: {{ int .pickerPort }}}
{{- end }}
{{- end }}
