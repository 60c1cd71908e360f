{{- $name := include "turnbridge.fullname" . }}
{{- $customSecrets := list .Values.tls.hostSecret .Values.tls.workerSecret | compact }}
{{- if and (eq .Values.tls.mode "existing") (ne (len (uniq $customSecrets)) 2) }}
  {{- fail "tls.mode=existing needs two different Secrets, in tls.hostSecret and tls.workerSecret" }}
{{- else if and (ne .Values.tls.mode "existing") $customSecrets }}
  {{- fail "tls.hostSecret and tls.workerSecret are read only with tls.mode=existing" }}
{{- end }}

{{- if eq .Values.tls.mode "generated" }}
{{- /* Two certificate authorities, so that a certificate stolen from a host is not valid as a worker's. */}}
{{- $existingCas := (lookup "v1" "Secret" .Release.Namespace (printf "%s-authorities" $name)).data }}
{{- $cas := dict }}
{{- range $component := list "host" "worker" }}
  {{- if $existingCas }}
    {{- $_ := set $cas $component (buildCustomCert (get $existingCas (printf "%s.crt" $component)) (get $existingCas (printf "%s.key" $component))) }}
  {{- else }}
    {{- $_ := set $cas $component (genCAWithKey (printf "%s %s authority" $name $component) 3650 (genPrivateKey "ecdsa")) }}
  {{- end }}
{{- end }}
---
# Mounted by no pod. It lets an upgrade issue certificates that running pods already trust.
apiVersion: v1
kind: Secret
metadata:
  {{- include "turnbridge.metadata" (list . "tls" "authorities") | nindent 2 }}
data:
  {{- range $component, $ca := $cas }}
  {{ $component }}.crt: {{ b64enc $ca.Cert }}
  {{ $component }}.key: {{ b64enc $ca.Key }}
  {{- end }}
{{- range $component, $peer := dict "host" "worker" "worker" "host" }}
{{- $generation := int $.Values.tls.generation | toString }}
{{- $existingSecret := lookup "v1" "Secret" $.Release.Namespace (printf "%s-%s-tls" $name $component) }}
{{- $keyPair := $existingSecret.data }}
{{- if not (and $existingCas (eq (dig "metadata" "annotations" "turnbridge/generation" "" $existingSecret) $generation)) }}
  {{- $subject := eq $component "host" | ternary "agent-host" "worker" }}
  {{- $certificate := genSignedCertWithKey $subject nil (list $subject) 3650 (get $cas $component) (genPrivateKey "ecdsa") }}
  {{- $keyPair = dict "tls.crt" (b64enc $certificate.Cert) "tls.key" (b64enc $certificate.Key) }}
{{- end }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  {{- include "turnbridge.metadata" (list $ "tls" (printf "%s-tls" $component)) | nindent 2 }}
  annotations: {turnbridge/generation: {{ quote $generation }}}
data:
  tls.crt: {{ get $keyPair "tls.crt" }}
  tls.key: {{ get $keyPair "tls.key" }}
  ca.crt: {{ b64enc (get $cas $peer).Cert }}
{{- end }}
{{- end }}

{{- if not .Values.tokenKey.existingSecret }}
{{- $generation := int .Values.tokenKey.generation | toString }}
{{- $existingSecret := lookup "v1" "Secret" .Release.Namespace (printf "%s-token-key" $name) }}
{{- $keys := $existingSecret.data }}
{{- if ne (dig "metadata" "annotations" "turnbridge/generation" "" $existingSecret) $generation }}
  {{- $keys = dict "token-key" (randAlphaNum 64 | b64enc) }}
  {{- with dig "data" "token-key" "" $existingSecret }}{{ $_ := set $keys "previous-token-key" . }}{{ end }}
{{- end }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "turnbridge.metadata" (list . "worker" "token-key") | nindent 2 }}
  annotations: {turnbridge/generation: {{ quote $generation }}}
data: {{- toYaml $keys | nindent 2 }}
{{- end }}
