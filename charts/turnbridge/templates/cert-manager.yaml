{{- if eq .Values.tls.mode "cert-manager" }}
{{- $name := include "turnbridge.fullname" . }}
{{- $issuesGatewayCertificate := and .Values.gateway.enabled (not .Values.gateway.internalTlsSecret) }}
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "turnbridge.metadata" (list . "tls" "self-signed") | nindent 2 }}
spec: {selfSigned: {}}
{{- range $component := list "host" "worker" (ternary "gateway" "" $issuesGatewayCertificate) | compact }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "turnbridge.metadata" (list $ "tls" (printf "%s-authority" $component)) | nindent 2 }}
spec:
  isCA: true
  commonName: {{ $name }} {{ $component }} authority
  secretName: {{ $name }}-{{ $component }}-authority
  duration: 87600h
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Never}
  issuerRef: {name: {{ $name }}-self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "turnbridge.metadata" (list $ "tls" $component) | nindent 2 }}
spec: {ca: {secretName: {{ $name }}-{{ $component }}-authority}}
{{- end }}
{{- /*
Hosts need the workers' CA certificate, but a node can read all of any Secret that its pods mount. So they take ca.crt
from `worker-trust`, whose certificate is valid only for an unused name, rather than from the workers' own Secret.
`gateway-trust` does the same for the gateway's CA certificate.
*/}}
{{- $certificates := list (list "host-tls" "host" "agent-host" "server auth") (list "worker-tls" "worker" "worker" "client auth") (list "worker-trust" "worker" "unused.invalid" "server auth") }}
{{- if $issuesGatewayCertificate }}
  {{- $certificates = concat $certificates (list (list "gateway-tls" "gateway" "gateway" "server auth") (list "gateway-trust" "gateway" "unused.invalid" "server auth")) }}
{{- end }}
{{- range $certificates }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "turnbridge.metadata" (list $ "tls" (index . 0)) | nindent 2 }}
spec:
  secretName: {{ $name }}-{{ index . 0 }}
  issuerRef: {name: {{ $name }}-{{ index . 1 }}}
  commonName: {{ index . 2 }}
  {{- if eq (first .) "gateway-tls" }}
  {{- include "turnbridge.gatewayNames" $ | fromJson | toYaml | nindent 2 }}
  {{- else }}
  dnsNames: [{{ index . 2 }}]
  {{- end }}
  usages: [digital signature, {{ index . 3 }}]
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Always}
{{- end }}
{{- end }}
