{{- if .Values.gateway.enabled }}
{{- $name := include "turnbridge.fullname" . }}
{{- $customSecrets := list .Values.gateway.internalTlsSecret .Values.gateway.internalCaSecret | compact }}
{{- if and $customSecrets (ne (len (uniq $customSecrets)) 2) }}
  {{- fail "gateway.internalTlsSecret and gateway.internalCaSecret go together and must differ, so that hosts never mount the gateway's key" }}
{{- end }}
{{- if and (not $customSecrets) (ne .Values.tls.mode "cert-manager") }}
{{- $existingCa := (lookup "v1" "Secret" .Release.Namespace (printf "%s-gateway-authority" $name)).data }}
{{- $ca := dict }}
{{- if $existingCa }}
  {{- $ca = buildCustomCert (get $existingCa "tls.crt") (get $existingCa "tls.key") }}
{{- else }}
  {{- $ca = genCAWithKey (printf "%s gateway authority" $name) 3650 (genPrivateKey "ecdsa") }}
{{- end }}
{{- $subjectAltNames := include "turnbridge.gatewayNames" . | fromJson }}
{{- $issuedFor := concat (list (int .Values.tls.generation)) $subjectAltNames.dnsNames $subjectAltNames.ipAddresses | join " " }}
{{- $existingTls := lookup "v1" "Secret" .Release.Namespace (printf "%s-gateway-tls" $name) }}
{{- $tls := $existingTls.data }}
{{- if not (and $existingCa (eq (dig "metadata" "annotations" "turnbridge/issued-for" "" $existingTls) $issuedFor)) }}
  {{- $certificate := genSignedCertWithKey "gateway" $subjectAltNames.ipAddresses $subjectAltNames.dnsNames 3650 $ca (genPrivateKey "ecdsa") }}
  {{- $tls = dict "tls.crt" (b64enc $certificate.Cert) "tls.key" (b64enc $certificate.Key) "ca.crt" (b64enc $ca.Cert) }}
{{- end }}
---
# Mounted by no pod. It lets an upgrade issue a certificate that hosts and callers already trust.
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  {{- include "turnbridge.metadata" (list . "gateway" "gateway-authority") | nindent 2 }}
data:
  tls.crt: {{ b64enc $ca.Cert }}
  tls.key: {{ b64enc $ca.Key }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  {{- include "turnbridge.metadata" (list . "gateway" "gateway-tls") | nindent 2 }}
  annotations: {turnbridge/issued-for: {{ quote $issuedFor }}}
data: {{- toYaml $tls | nindent 2 }}
---
# For hosts. It is separate from the key because a node can read all of any Secret that its pods mount.
apiVersion: v1
kind: Secret
metadata:
  {{- include "turnbridge.metadata" (list . "gateway" "gateway-trust") | nindent 2 }}
data:
  ca.crt: {{ b64enc $ca.Cert }}
{{- end }}
{{- if not .Values.gateway.signingKeySecret }}
{{- $existingKey := (lookup "v1" "Secret" .Release.Namespace (printf "%s-gateway-signing" $name)).data }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "turnbridge.metadata" (list . "gateway" "gateway-signing") | nindent 2 }}
data: {{- $existingKey | default (dict "signing-key.pem" (genPrivateKey "ecdsa" | b64enc)) | toYaml | nindent 2 }}
{{- end }}
{{- end }}
