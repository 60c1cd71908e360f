{{/* The flags for metrics and traces, as items of a container's `args`. Takes (list $ servesMetrics). */}}
{{- define "turnbridge.telemetryArgs" -}}
{{- $monitoring := (first .).Values.monitoring -}}
{{- if and $monitoring.enabled (last .) }}
- --metrics-listen=0.0.0.0:9464
{{- end }}
{{- with $monitoring.traces.endpoint }}
- {{ print "--otlp-endpoint=" . | quote }}
{{- end }}
{{- end }}

{{/* The metrics port, to end a container's inline list of `ports`. Takes (list $ servesMetrics). */}}
{{- define "turnbridge.metricsPort" -}}
{{ if and (first .).Values.monitoring.enabled (last .) }}, {name: metrics, containerPort: 9464}{{ end }}
{{- end }}

{{/* The metadata of an object that Prometheus or Grafana looks for. Takes (list $ name). */}}
{{- define "turnbridge.monitoringMetadata" -}}
{{- $metadata := include "turnbridge.metadata" (list (first .) "monitoring" (last .)) | fromYaml -}}
{{- $_ := mergeOverwrite $metadata.labels (first .).Values.monitoring.labels -}}
{{- toYaml $metadata -}}
{{- end }}
