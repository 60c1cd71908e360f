{{- $name := include "turnbridge.fullname" . }}
{{- $monitoring := .Values.monitoring }}
{{- $releaseLabels := dict "app.kubernetes.io/name" "turnbridge" "app.kubernetes.io/instance" .Release.Name }}
{{- if $monitoring.enabled }}
{{- if $monitoring.podMonitor }}
{{- /* The gateway is a worker too, and must not be scraped twice. */}}
{{- $excludeChartPods := dict "key" "app.kubernetes.io/name" "operator" "NotIn" "values" (list "turnbridge") }}
{{- $workerSelector := dict "matchLabels" (dict "turnbridge/worker" $name) "matchExpressions" (list $excludeChartPods) }}
{{- range $suffix, $selector := dict "" (dict "matchLabels" $releaseLabels) "workers" $workerSelector }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "turnbridge.monitoringMetadata" (list $ $suffix) | nindent 2 }}
spec:
  selector: {{- toYaml $selector | nindent 4 }}
  podMetricsEndpoints:
    - port: metrics
      relabelings: [{action: replace, targetLabel: job, replacement: {{ quote $name }}}]
{{- end }}
{{- end }}
{{- if $monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "turnbridge.monitoringMetadata" (list . "") | nindent 2 }}
spec:
  {{- $labelMatchers := printf "namespace=%q, job=%q" .Release.Namespace $name }}
  {{- .Files.Get "files/alerts.yaml" | replace `job="turnbridge"` $labelMatchers | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- $metadata := include "turnbridge.monitoringMetadata" (list . "dashboard") | fromYaml }}
  {{- merge $metadata (dict "labels" (dict "grafana_dashboard" "1")) | toYaml | nindent 2 }}
data:
  turnbridge.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
{{- if and .Values.networkPolicy.enabled $monitoring.scrapeFrom }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "turnbridge.metadata" (list . "monitoring" "metrics") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- toYaml $releaseLabels | nindent 6 }}
    # Selecting any other pod would close its other ports.
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [manager, gateway{{ if $monitoring.hosts }}, host{{ end }}]}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 9464, protocol: TCP}]
      from: {{- toYaml $monitoring.scrapeFrom | nindent 8 }}
{{- end }}
{{- end }}
{{- if and $monitoring.traces.endpoint .Values.networkPolicy.enabled }}
{{- if not $monitoring.traces.collector }}
  {{- fail "hosts could not reach monitoring.traces.endpoint: name its pods or addresses in monitoring.traces.collector" }}
{{- end }}
{{- $url := urlParse $monitoring.traces.endpoint }}
{{- $port := regexFind ":[0-9]+$" $url.host | trimPrefix ":" | default (eq $url.scheme "https" | ternary "443" "80") }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "turnbridge.metadata" (list . "monitoring" "traces") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "turnbridge.selector" (list . "host") | nindent 6 }}
  policyTypes: [Egress]
  egress:
    - ports: [{port: {{ $port }}, protocol: TCP}]
      to: {{- toYaml $monitoring.traces.collector | nindent 8 }}
{{- end }}
