{{- $fullname := include "turnbridge.fullname" . }}
{{- range $name, $pool := include "turnbridge.pools" . | fromYaml }}
---
apiVersion: v1
kind: Pod
metadata:
  {{- include "turnbridge.metadata" (list $ "self-test" (list $pool.suffix "test" | compact | join "-")) | nindent 2 }}
    turnbridge/worker: {{ $fullname }}
  annotations:
    helm.sh/hook: test
    # A pod that failed stays, for its log.
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  {{- include "turnbridge.pod" (list $ $.Values.manager) | nindent 2 }}
  serviceAccountName: {{ $fullname }}-worker
  restartPolicy: Never
  containers:
    - name: test
      {{- include "turnbridge.container" (list $ $.Values.images.worker) | nindent 6 }}
      args: [self-test, --pool={{ $name }}]
      env:
        - name: TURNBRIDGE_POD_IP
          valueFrom: {fieldRef: {fieldPath: status.podIP}}
      resources: {{- toYaml $.Values.manager.resources | nindent 8 }}
      volumeMounts: [{name: turnbridge, mountPath: /var/run/turnbridge, readOnly: true}]
  volumes: {{- include "turnbridge.credentialsVolume" $ | nindent 4 }}
{{- end }}
