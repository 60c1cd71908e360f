{{- $name := include "turnbridge.fullname" . }}
{{- $pools := include "turnbridge.poolNames" (list . "") }}
{{- $deploymentPools := include "turnbridge.poolNames" (list . "deployment") }}
{{- $sandboxPools := include "turnbridge.poolNames" (list . "agent-sandbox") }}
# It has no RoleBinding, so that hosts get none of the permissions of the namespace's default account.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "turnbridge.metadata" (list . "host" "host") | nindent 2 }}
automountServiceAccountToken: false
{{- range $role := list "worker" "manager" }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "turnbridge.metadata" (list $ $role $role) | nindent 2 }}
  {{- with and (eq $role "worker") $.Values.workers.serviceAccountAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "turnbridge.metadata" (list $ $role $role) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-{{ $role }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-{{ $role }}, namespace: {{ $.Release.Namespace | quote }}}
  {{- with and (eq $role "worker") $.Values.workers.extraSubjects }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "turnbridge.metadata" (list . "worker" "worker") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: {{ $pools }}, verbs: [get, list, watch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  {{- if fromJsonArray $deploymentPools }}
  - {apiGroups: [""], resources: [pods], verbs: [patch, delete]}
  - {apiGroups: [apps], resources: [deployments], resourceNames: {{ $deploymentPools }}, verbs: [get]}
  {{- end }}
  {{- if fromJsonArray $sandboxPools }}
  - {apiGroups: [extensions.agents.x-k8s.io], resources: [sandboxclaims], verbs: [get, list, watch, create, delete]}
  - {apiGroups: [agents.x-k8s.io], resources: [sandboxes], verbs: [get]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "turnbridge.metadata" (list . "manager" "manager") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: {{ $pools }}, verbs: [get, list, watch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, delete]}
  {{- if fromJsonArray $deploymentPools }}
  - {apiGroups: [apps], resources: [deployments], resourceNames: {{ $deploymentPools }}, verbs: [get]}
  - {apiGroups: [apps], resources: [deployments/scale], resourceNames: {{ $deploymentPools }}, verbs: [get, patch]}
  {{- end }}
  {{- if fromJsonArray $sandboxPools }}
  - {apiGroups: [extensions.agents.x-k8s.io], resources: [sandboxwarmpools/scale], resourceNames: {{ $sandboxPools }}, verbs: [get, patch]}
  {{- end }}
