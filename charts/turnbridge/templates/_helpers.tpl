{{- define "turnbridge.fullname" -}}
{{- $name := .Values.fullnameOverride | default (contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name)) -}}
{{- if gt (len $name) 40 }}{{ fail (printf "the name %q is longer than 40 characters: set fullnameOverride" $name) }}{{ end -}}
{{- $name -}}
{{- end }}

{{/* Takes (list $ component). */}}
{{- define "turnbridge.selector" -}}
app.kubernetes.io/name: turnbridge
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* An object's name, namespace and, last, labels. Takes (list $ component name); the name follows the full name. */}}
{{- define "turnbridge.metadata" -}}
{{- $ := first . -}}
name: {{ list (include "turnbridge.fullname" $) (index . 2) | compact | join "-" }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "turnbridge.selector" (list $ (index . 1)) | nindent 2 }}
  app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
{{- end }}

{{/* The pools with their settings filled in, as YAML keyed by the name that workers use. */}}
{{- define "turnbridge.pools" -}}
{{- $pools := dict -}}
{{- range $key, $overrides := .Values.pools -}}
  {{- if not (kindIs "invalid" $overrides) -}}
    {{- $suffix := eq $key "default" | ternary "" $key -}}
    {{- $pool := mergeOverwrite (deepCopy $.Values.host) (deepCopy $overrides) (dict "suffix" $suffix) -}}
    {{- $_ := set $pool "servesGateway" (and $.Values.gateway.enabled (eq $key $.Values.gateway.pool)) -}}
    {{- if and $pool.servesGateway $pool.sharedVolumeClaim -}}
      {{- fail (printf "pool %s serves the gateway, whose tenants must not share a volume: set its sharedVolumeClaim to \"\", or name another gateway.pool" $key) -}}
    {{- end -}}
    {{- if gt (int $pool.warm.min) (int $pool.warm.max) -}}
      {{- fail (printf "pool %s: warm.min (%v) is above warm.max (%v)" $key $pool.warm.min $pool.warm.max) -}}
    {{- end -}}
    {{- $_ := set $pools (list (include "turnbridge.fullname" $) $suffix | compact | join "-") $pool -}}
  {{- end -}}
{{- end -}}
{{- if not $pools }}{{ fail "`pools` is empty: name at least one" }}{{ end -}}
{{- toYaml $pools -}}
{{- end }}

{{/* The pools' names, as a YAML list; with a backend, only those on it. Takes (list $ backend). */}}
{{- define "turnbridge.poolNames" -}}
{{- $names := list -}}
{{- range $name, $pool := include "turnbridge.pools" (first .) | fromYaml -}}
  {{- if has (last $) (list "" $pool.backend) }}{{ $names = append $names $name }}{{ end -}}
{{- end -}}
{{- toJson $names -}}
{{- end }}

{{/* A container's image and its `restricted` security context. Takes (list $ image). */}}
{{- define "turnbridge.container" -}}
{{- $ := first . }}{{ $image := last . -}}
image: {{ $image.repository }}{{ if $image.digest }}@{{ $image.digest }}{{ else }}:{{ $image.tag | default $.Chart.AppVersion }}{{ end }}
imagePullPolicy: {{ $.Values.images.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* The security and scheduling fields of every pod. Takes (list $ settings). */}}
{{- define "turnbridge.pod" -}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with (first .).Values.images.pullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- range $field, $value := pick (last .) "runtimeClassName" "priorityClassName" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" }}
{{- if $value }}
{{ dict $field $value | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{/* The projected sources of one side's TLS directory. Takes (list $ "host") or (list $ "worker"). */}}
{{- define "turnbridge.tlsSources" -}}
{{- $ := first . }}{{ $component := last . }}{{ $name := include "turnbridge.fullname" $ -}}
{{- $secretName := get $.Values.tls (printf "%sSecret" $component) | default (printf "%s-%s-tls" $name $component) -}}
{{- if eq $.Values.tls.mode "cert-manager" -}}
- secret: {name: {{ $secretName }}, items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}]}
- secret: {name: {{ $name }}-{{ eq $component "host" | ternary "worker-trust" "host-tls" }}, items: [{key: ca.crt, path: ca.crt}]}
{{- else -}}
- secret: {name: {{ $secretName }}}
{{- end }}
{{- end }}

{{/* The volume that a worker mounts at /var/run/turnbridge. */}}
{{- define "turnbridge.credentialsVolume" -}}
- name: turnbridge
  projected:
    defaultMode: 288 # 0440
    sources:
      {{- include "turnbridge.tlsSources" (list . "worker") | nindent 6 }}
      - secret: {name: {{ .Values.tokenKey.existingSecret | default (printf "%s-token-key" (include "turnbridge.fullname" .)) }}}
{{- end }}

{{/* A map as a container's variables. */}}
{{- define "turnbridge.env" -}}
{{- range $name, $value := . }}
- {name: {{ quote $name }}, value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}}
{{- end }}
{{- end }}

{{/* The DNS name of one of the gateway's Services. Takes (list $ "gateway") or (list $ "broker"). */}}
{{- define "turnbridge.gatewayHost" -}}
{{ include "turnbridge.fullname" (first .) }}-{{ last . }}.{{ (first .).Release.Namespace }}.svc
{{- end }}

{{- define "turnbridge.gatewayInternalTls" -}}
{{ .Values.gateway.internalTlsSecret | default (printf "%s-gateway-tls" (include "turnbridge.fullname" .)) }}
{{- end }}

{{/* The names on the certificate that the chart issues to the gateway, as JSON with `dnsNames` and `ipAddresses`. */}}
{{- define "turnbridge.gatewayNames" -}}
{{- $dnsNames := list (include "turnbridge.gatewayHost" (list . "gateway")) (include "turnbridge.gatewayHost" (list . "broker")) -}}
{{- $ipAddresses := list -}}
{{- if and .Values.gateway.publicUrl (not .Values.gateway.tlsSecret) -}}
  {{- $publicHostname := (urlParse .Values.gateway.publicUrl).hostname -}}
  {{- if regexMatch "^[0-9.]+$|:" $publicHostname }}{{ $ipAddresses = list $publicHostname }}{{ else }}{{ $dnsNames = append $dnsNames $publicHostname | uniq }}{{ end -}}
{{- end -}}
{{- dict "dnsNames" $dnsNames "ipAddresses" $ipAddresses | toJson -}}
{{- end }}

{{- define "turnbridge.gatewayUrl" -}}
{{ .Values.gateway.publicUrl | default (printf "https://%s:%v" (include "turnbridge.gatewayHost" (list . "gateway")) .Values.gateway.service.port | trimSuffix ":443") }}
{{- end }}
