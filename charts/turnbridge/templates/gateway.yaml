{{- if .Values.gateway.enabled }}
{{- $name := include "turnbridge.fullname" . }}
{{- $gateway := .Values.gateway }}
{{- $usesSqlite := not $gateway.database.existingSecret }}
{{- $pool := "" }}
{{- range $poolName, $settings := include "turnbridge.pools" . | fromYaml }}{{ if $settings.servesGateway }}{{ $pool = $poolName }}{{ end }}{{ end }}
{{- if not $pool }}{{ fail (printf "gateway.pool is %q, which is not in `pools`" $gateway.pool) }}{{ end }}
{{- if and $usesSqlite (gt (int $gateway.replicas) 1) }}
  {{- fail "gateway.replicas above 1 needs PostgreSQL: set gateway.database.existingSecret" }}
{{- end }}
{{- $policy := deepCopy $gateway.policy }}
{{- if $gateway.serviceAccountTokens.workloads }}
  {{- $serviceAccountDirectory := "/var/run/secrets/kubernetes.io/serviceaccount" }}
  {{- $jwksSettings := dict "jwksUrl" "https://kubernetes.default.svc/openid/v1/jwks" "caFile" (print $serviceAccountDirectory "/ca.crt") "tokenFile" (print $serviceAccountDirectory "/token") }}
  {{- $_ := set $policy "issuers" (append ($policy.issuers | default list) (merge $jwksSettings $gateway.serviceAccountTokens)) }}
{{- end }}
{{- $hasInboundPartner := false }}
{{- range $tenant := $policy.tenants }}
  {{- range $connection := ($tenant | default dict).connections }}
    {{- if ($connection | default dict).inbound }}{{ $hasInboundPartner = true }}{{ end }}
  {{- end }}
{{- end }}
{{- if not (or $policy.issuers $hasInboundPartner) }}
  {{- fail "nobody could call the gateway: set gateway.policy.issuers, gateway.serviceAccountTokens.workloads or a tenant's inbound connection" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "turnbridge.metadata" (list . "gateway" "gateway-policy") | nindent 2 }}
data:
  policy.yaml: {{ toYaml $policy | toJson }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "turnbridge.metadata" (list . "gateway" "gateway-releases") | nindent 2 }}
data:
  {{- range $file, $release := $gateway.releases }}
  {{ $file }}.yaml: {{ toYaml $release | toJson }}
  {{- end }}
{{- if and $usesSqlite (not $gateway.database.volume.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "turnbridge.metadata" (list . "gateway" "gateway") | nindent 2 }}
  # Runs and receipts are records, so they outlive the release.
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: {{ $gateway.database.volume.size }}}}
  {{- with $gateway.database.volume.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "turnbridge.metadata" (list . "gateway" "gateway") | nindent 2 }}
  {{- with $gateway.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $gateway.service.type }}
  selector: {{- include "turnbridge.selector" (list . "gateway") | nindent 4 }}
  ports: [{name: https, port: {{ $gateway.service.port }}, targetPort: https}]
---
# A separate Service, so that a load balancer never exposes the broker.
apiVersion: v1
kind: Service
metadata:
  {{- include "turnbridge.metadata" (list . "gateway" "broker") | nindent 2 }}
spec:
  selector: {{- include "turnbridge.selector" (list . "gateway") | nindent 4 }}
  ports: [{name: broker, port: 8444, targetPort: broker}]
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "turnbridge.metadata" (list . "gateway" "gateway") | nindent 2 }}
  {{- with $gateway.serviceAccountAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "turnbridge.metadata" (list . "gateway" "gateway") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-worker}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-gateway, namespace: {{ .Release.Namespace | quote }}}
{{- if gt (int $gateway.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "turnbridge.metadata" (list . "gateway" "gateway") | nindent 2 }}
spec:
  maxUnavailable: 1
  # A gateway that cannot start must not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "turnbridge.selector" (list . "gateway") | nindent 6 }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "turnbridge.metadata" (list . "gateway" "gateway") | nindent 2 }}
spec:
  replicas: {{ $gateway.replicas }}
  revisionHistoryLimit: 2
  # With SQLite the old pod must close the database file first.
  strategy: {type: {{ $usesSqlite | ternary "Recreate" "RollingUpdate" }}}
  selector:
    matchLabels: {{- include "turnbridge.selector" (list . "gateway") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "turnbridge.selector" (list . "gateway") | nindent 8 }}
        turnbridge/worker: {{ $name }}
      annotations: {turnbridge/policy-checksum: {{ toYaml $policy | sha256sum | quote }}}
    spec:
      {{- include "turnbridge.pod" (list . $gateway) | nindent 6 }}
      serviceAccountName: {{ $name }}-gateway
      containers:
        - name: gateway
          {{- include "turnbridge.container" (list . .Values.images.worker) | nindent 10 }}
          command: [a2a-gateway, serve]
          args:
            - --pool={{ $pool }}
            - --listen=0.0.0.0:8443
            - --public-url={{ include "turnbridge.gatewayUrl" . }}
            - --tls-dir=/turnbridge/tls
            - --broker-listen=0.0.0.0:8444
            - --broker-tls-dir=/turnbridge/internal-tls
            - --releases=/turnbridge/releases
            - --policy=/turnbridge/policy/policy.yaml
            - --signing-key=/turnbridge/signing/signing-key.pem
            {{- with include "turnbridge.telemetryArgs" (list $ true) }}{{ trim . | nindent 12 }}{{ end }}
          env:
            - name: A2A_GATEWAY_DATABASE
              {{- if $usesSqlite }}
              value: /var/lib/turnbridge/gateway.db
              {{- else }}
              valueFrom: {secretKeyRef: {name: {{ $gateway.database.existingSecret }}, key: url}}
              {{- end }}
            {{- with $gateway.env }}{{ include "turnbridge.env" . | trim | nindent 12 }}{{ end }}
          {{- with $gateway.envFrom }}
          envFrom: {{- toYaml . | nindent 12 }}
          {{- end }}
          ports: [{name: https, containerPort: 8443}, {name: broker, containerPort: 8444}{{ include "turnbridge.metricsPort" (list $ true) }}]
          startupProbe: {tcpSocket: {port: https}, periodSeconds: 1, failureThreshold: 120}
          readinessProbe: {httpGet: {scheme: HTTPS, port: https, path: /healthz}, periodSeconds: 10, timeoutSeconds: 5}
          resources: {{- toYaml $gateway.resources | nindent 12 }}
          volumeMounts:
            - {name: turnbridge, mountPath: /var/run/turnbridge, readOnly: true}
            {{- range list "tls" "internal-tls" "signing" "releases" "policy" }}
            - {name: {{ . }}, mountPath: /turnbridge/{{ . }}, readOnly: true}
            {{- end }}
            - {name: tmp, mountPath: /tmp}
            {{- if $usesSqlite }}
            - {name: database, mountPath: /var/lib/turnbridge}
            {{- end }}
      volumes:
        {{- include "turnbridge.credentialsVolume" . | nindent 8 }}
        {{- $internalTlsSecret := include "turnbridge.gatewayInternalTls" . }}
        {{- $signingKeySecret := $gateway.signingKeySecret | default (printf "%s-gateway-signing" $name) }}
        {{- range $volume, $secret := dict "tls" ($gateway.tlsSecret | default $internalTlsSecret) "internal-tls" $internalTlsSecret "signing" $signingKeySecret }}
        - {name: {{ $volume }}, secret: {secretName: {{ $secret }}, defaultMode: 288}}
        {{- end }}
        - {name: releases, configMap: {name: {{ $name }}-gateway-releases}}
        - {name: policy, configMap: {name: {{ $name }}-gateway-policy}}
        - {name: tmp, emptyDir: {}}
        {{- if $usesSqlite }}
        - name: database
          persistentVolumeClaim: {claimName: {{ $gateway.database.volume.existingClaim | default (printf "%s-gateway" $name) }}}
        {{- end }}
{{- end }}
