{{- with .Values.networkPolicy }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "turnbridge.metadata" (list $ "host" "host") | nindent 2 }}
spec:
  # A claim changes none of these labels.
  podSelector:
    matchLabels: {{- include "turnbridge.selector" (list $ "host") | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 8088, protocol: TCP}]
      from:
        - podSelector: {matchLabels: {turnbridge/worker: {{ include "turnbridge.fullname" $ }}}}
        {{- with .extraWorkers }}{{ toYaml . | nindent 8 }}{{ end }}
  egress:
    {{- with .dns }}
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
      to: {{- toYaml . | nindent 8 }}
    {{- end }}
    {{- if .publicHttps }}
    {{- /* 168.63.129.16 is Azure's platform address; 2002::/16 and 2001::/32 embed IPv4 addresses. */}}
    {{- $blockedIpv4Ranges := list "0.0.0.0/8" "10.0.0.0/8" "100.64.0.0/10" "127.0.0.0/8" "168.63.129.16/32" "169.254.0.0/16" "172.16.0.0/12" "192.0.0.0/24" "192.168.0.0/16" "198.18.0.0/15" "224.0.0.0/3" }}
    {{- $blockedIpv6Ranges := list "2001::/32" "2002::/16" }}
    {{- range .extraPrivateRanges }}
      {{- if not (contains ":" .) }}{{ $blockedIpv4Ranges = append $blockedIpv4Ranges . }}
      {{- else if regexMatch "^[23][0-9a-fA-F]{3}:" . }}{{ $blockedIpv6Ranges = append $blockedIpv6Ranges . }}{{ end }}
    {{- end }}
    - ports: [{port: 443, protocol: TCP}]
      to:
        - ipBlock: {cidr: 0.0.0.0/0, except: {{ toJson $blockedIpv4Ranges }}}
        - ipBlock: {cidr: "2000::/3", except: {{ toJson $blockedIpv6Ranges }}}
    {{- end }}
    # The mock model of `helm test`.
    - ports: [{port: 8089, protocol: TCP}]
      to:
        - podSelector:
            matchLabels: {{- include "turnbridge.selector" (list $ "self-test") | nindent 14 }}
    {{- if $.Values.gateway.enabled }}
    - ports: [{port: 8444, protocol: TCP}]
      to:
        - podSelector:
            matchLabels: {{- include "turnbridge.selector" (list $ "gateway") | nindent 14 }}
    {{- end }}
    {{- with .extraEgress }}{{ toYaml . | nindent 4 }}{{ end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "turnbridge.metadata" (list $ "manager" "manager") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "turnbridge.selector" (list $ "manager") | nindent 6 }}
  policyTypes: [Ingress]
{{- if $.Values.gateway.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "turnbridge.metadata" (list $ "gateway" "gateway") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "turnbridge.selector" (list $ "gateway") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8443, protocol: TCP}]
      {{- with $.Values.gateway.allowFrom }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
    - ports: [{port: 8444, protocol: TCP}]
      from:
        - podSelector:
            matchLabels: {{- include "turnbridge.selector" (list $ "host") | nindent 14 }}
{{- end }}
{{- end }}
{{- end }}
