apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "turnbridge.metadata" (list . "manager" "manager") | nindent 2 }}
spec:
  replicas: {{ .Values.manager.replicas }}
  revisionHistoryLimit: 2
  selector:
    matchLabels: {{- include "turnbridge.selector" (list . "manager") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "turnbridge.selector" (list . "manager") | nindent 8 }}
    spec:
      {{- include "turnbridge.pod" (list . .Values.manager) | nindent 6 }}
      serviceAccountName: {{ include "turnbridge.fullname" . }}-manager
      containers:
        - name: manager
          {{- include "turnbridge.container" (list . .Values.images.worker) | nindent 10 }}
          args:
            - manage
            {{- with include "turnbridge.telemetryArgs" (list $ true) }}{{ trim . | nindent 12 }}{{ end }}
          {{- if .Values.monitoring.enabled }}
          ports: [{name: metrics, containerPort: 9464}]
          {{- end }}
          env:
            - {name: TURNBRIDGE_LOG, value: worker_proxy=info}
            - {name: TURNBRIDGE_POOLS, value: {{ include "turnbridge.poolNames" (list . "") | fromJsonArray | join "," | quote }}}
          resources: {{- toYaml .Values.manager.resources | nindent 12 }}
