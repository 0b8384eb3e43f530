{{/* Fails the rendering for values that would stop the pods, or hide them from their probes. */}}
{{- define "paceline.check" -}}
{{- $values := .Values }}
{{- $flags := $values.flags | default dict }}
{{- if and (gt (int $values.nodes) 1) (not $values.secrets.cluster.name) }}
{{- fail "several nodes need secrets.cluster.name" }}
{{- end }}
{{- if and $values.serveWithoutKey $values.secrets.apiKey.name }}
{{- fail "serveWithoutKey contradicts secrets.apiKey.name; set only one" }}
{{- end }}
{{- if and (get $flags "enable-training-routes") (not ($values.secrets.adminKey).name) }}
{{- fail "flags.enable-training-routes needs secrets.adminKey.name" }}
{{- end }}
{{- if not (has (get $flags "host") (list "" "::" "0.0.0.0")) }}
{{- fail "flags.host: probes and the Service reach a pod only on :: or 0.0.0.0" }}
{{- end }}

{{- $ranks := include "paceline.ranks" $values | int }}
{{- $gpus := mul $values.gpus $values.nodes }}
{{- if and $gpus (gt $ranks $gpus) }}
{{- fail (printf "flags: the layout has %d ranks, and gpus times nodes is only %d" $ranks $gpus) }}
{{- else if mod $ranks $values.nodes }}
{{- fail (printf "flags: the layout's %d ranks are not a multiple of nodes" $ranks) }}
{{- end }}

{{- $known := .Files.Get "files/flags.yaml" | fromYaml }}
{{- range $flag, $value := $flags }}
{{- $name := trimPrefix "no-" $flag }}
{{- $isOff := or (ne $name $flag) (eq (toString $value) "false") }}
{{- if hasKey $known.owned $name }}
{{- fail (printf "flags.%s: %s" $flag (get $known.owned $name)) }}
{{- else if hasKey $known.refused $name }}
{{- if not $isOff }}
{{- fail (printf "flags.%s is not supported: %s" $flag (get $known.refused $name)) }}
{{- end }}
{{- else if not (has $name $known.accepted) }}
{{- fail (printf "flags.%s: there is no such flag; see paceline serve --help" $flag) }}
{{- end }}
{{- end }}

{{- range $values.env }}
{{- if eq (toString .name) "PACELINE_API_KEY" }}
{{- fail "env: PACELINE_API_KEY comes from secrets.apiKey" }}
{{- else if has .name (list "PACELINE_HTTP_PORT" "PACELINE_GRPC_PORT") }}
{{- fail (printf "env: %s is fixed in the pods; set service.httpPort or service.grpcPort" .name) }}
{{- end }}
{{- end }}
{{- end }}
