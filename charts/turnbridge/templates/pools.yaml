{{- range $name, $pool := include "turnbridge.pools" . | fromYaml }}
---
# Describes the pool to workers and to the manager. It owns the pool's Leases, and they own the claimed pods.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "turnbridge.metadata" (list $ "pool" $pool.suffix) | nindent 2 }}
    turnbridge/pool: {{ $name }}
data:
  backend: {{ $pool.backend }}
  minWarm: {{ int $pool.warm.min | quote }}
  maxWarm: {{ int $pool.warm.max | quote }}
  scaleDownAfterSeconds: {{ int $pool.warm.scaleDownAfterSeconds | quote }}
  leaseSeconds: {{ int $pool.leaseSeconds | quote }}
---
{{- if eq $pool.backend "deployment" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "turnbridge.metadata" (list $ "host" $pool.suffix) | nindent 2 }}
spec:
  # No `replicas`: the manager sets it.
  revisionHistoryLimit: 2
  strategy: {rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}}
  selector:
    matchLabels:
      turnbridge/pool: {{ $name }}
      turnbridge/state: standby
  template:
    {{- include "turnbridge.hostPod" (list $ $name $pool) | nindent 4 }}
{{- else }}
apiVersion: extensions.agents.x-k8s.io/v1beta1
kind: SandboxTemplate
metadata:
  {{- include "turnbridge.metadata" (list $ "host" $pool.suffix) | nindent 2 }}
spec:
  # NetworkPolicies are additive, so the controller's would allow traffic that this chart's blocks.
  networkPolicyManagement: Unmanaged
  podTemplate:
    {{- include "turnbridge.hostPod" (list $ $name $pool) | nindent 4 }}
---
apiVersion: extensions.agents.x-k8s.io/v1beta1
kind: SandboxWarmPool
metadata:
  {{- include "turnbridge.metadata" (list $ "host" $pool.suffix) | nindent 2 }}
spec:
  # No `replicas`: the manager sets it.
  sandboxTemplateRef: {name: {{ $name }}}
  # `Recreate` races with claims.
  updateStrategy: {type: OnReplenish}
{{- end }}
{{- end }}
