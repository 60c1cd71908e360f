{{/* A host's pod template, for both backends. Takes (list $ name pool). */}}
{{- define "turnbridge.hostPod" -}}
{{- $ := first . }}{{ $pool := last . -}}
{{- $image := deepCopy ($pool.copilot | ternary $.Values.images.hostCopilot $.Values.images.host) -}}
{{- if or $pool.image.repository $pool.image.tag }}{{ $_ := set $image "digest" "" }}{{ end -}}
metadata:
  labels:
    {{- include "turnbridge.selector" (list $ "host") | nindent 4 }}
    turnbridge/pool: {{ index . 1 }}
    {{- if eq $pool.backend "deployment" }}
    turnbridge/state: standby
    {{- end }}
    {{- with $pool.podLabels }}{{ toYaml . | nindent 4 }}{{ end }}
  {{- with $pool.podAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- include "turnbridge.pod" (list $ $pool) | nindent 2 }}
  serviceAccountName: {{ include "turnbridge.fullname" $ }}-host
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: {{ add $pool.drainSeconds 5 }}
  containers:
    - name: host
      {{- include "turnbridge.container" (list $ (mergeOverwrite $image $pool.image)) | nindent 6 }}
      args:
        - --tls-dir=/turnbridge/tls
        - --state-dir=/turnbridge/state
        - --workspace-root=/workspace
        - --scratch-root=/scratch
        - --drain-seconds={{ int $pool.drainSeconds }}
        - --command-writable=/dev/shm
        {{- if $pool.podIsSandbox }}
        - --pod-is-sandbox
        {{- end }}
        {{- if $pool.servesGateway }}
        - --mcp-url=https://{{ include "turnbridge.gatewayHost" (list $ "broker") }}:8444/mcp
        - --mcp-ca-file=/turnbridge/broker/ca.crt
        {{- end }}
        {{- with $pool.extraArgs }}{{ toYaml . | nindent 8 }}{{ end }}
        {{- with include "turnbridge.telemetryArgs" (list $ $.Values.monitoring.hosts) }}{{ trim . | nindent 8 }}{{ end }}
      env:
        - name: AGENT_HOST_POD_UID
          valueFrom: {fieldRef: {fieldPath: metadata.uid}}
        {{- with $pool.env }}{{ include "turnbridge.env" . | trim | nindent 8 }}{{ end }}
      ports: [{name: https, containerPort: 8088}{{ include "turnbridge.metricsPort" (list $ $.Values.monitoring.hosts) }}]
      # The startup probe makes a new pod claimable within a second, so that the readiness probe can be infrequent.
      # There is no liveness probe: a restarted host refuses every run.
      startupProbe: {tcpSocket: {port: https}, periodSeconds: 1, failureThreshold: 120}
      readinessProbe: {httpGet: {scheme: HTTPS, port: https, path: /healthz}, periodSeconds: 10, timeoutSeconds: 5}
      resources: {{- toYaml $pool.resources | nindent 8 }}
      volumeMounts:
        - {name: tls, mountPath: /turnbridge/tls, readOnly: true}
        - {name: state, mountPath: /turnbridge/state}
        - {name: workspace, mountPath: /workspace}
        - {name: scratch, mountPath: /scratch}
        - {name: tmp, mountPath: /tmp}
        {{- if $pool.servesGateway }}
        - {name: broker, mountPath: /turnbridge/broker, readOnly: true}
        {{- end }}
        {{- with $pool.extraVolumeMounts }}{{ toYaml . | nindent 8 }}{{ end }}
  volumes:
    - name: tls
      projected:
        defaultMode: 288 # 0440
        sources: {{- include "turnbridge.tlsSources" (list $ "host") | nindent 10 }}
    - {name: state, emptyDir: {}}
    {{- if $pool.sharedVolumeClaim }}
    - {name: workspace, persistentVolumeClaim: {claimName: {{ $pool.sharedVolumeClaim | quote }}}}
    {{- else }}
    - {name: workspace, emptyDir: {}}
    {{- end }}
    - {name: scratch, emptyDir: {}}
    - {name: tmp, emptyDir: {}}
    {{- if $pool.servesGateway }}
    - name: broker
      secret:
        secretName: {{ $.Values.gateway.internalCaSecret | default (printf "%s-gateway-trust" (include "turnbridge.fullname" $)) }}
        items: [{key: ca.crt, path: ca.crt}]
    {{- end }}
    {{- with $pool.extraVolumes }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}
