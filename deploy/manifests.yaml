# Rendered from charts/turnbridge by deploy/render-manifests. The Secrets come from deploy/make-secrets.
---
# Source: turnbridge/templates/network-policy.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: turnbridge-host
  namespace: "turnbridge"
  labels:
    app.kubernetes.io/name: turnbridge
    app.kubernetes.io/instance: "turnbridge"
    app.kubernetes.io/component: host
    app.kubernetes.io/version: "0.1.0"
spec:
  # A claim changes none of these labels.
  podSelector:
    matchLabels:
      app.kubernetes.io/name: turnbridge
      app.kubernetes.io/instance: "turnbridge"
      app.kubernetes.io/component: host
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 8088, protocol: TCP}]
      from:
        - podSelector: {matchLabels: {turnbridge/worker: turnbridge}}
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
      to:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: kube-system
          podSelector:
            matchLabels:
              k8s-app: kube-dns
    - ports: [{port: 443, protocol: TCP}]
      to:
        - ipBlock: {cidr: 0.0.0.0/0, except: ["0.0.0.0/8","10.0.0.0/8","100.64.0.0/10","127.0.0.0/8","168.63.129.16/32","169.254.0.0/16","172.16.0.0/12","192.0.0.0/24","192.168.0.0/16","198.18.0.0/15","224.0.0.0/3"]}
        - ipBlock: {cidr: "2000::/3", except: ["2001::/32","2002::/16"]}
    # The mock model of `helm test`.
    - ports: [{port: 8089, protocol: TCP}]
      to:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: turnbridge
              app.kubernetes.io/instance: "turnbridge"
              app.kubernetes.io/component: self-test
---
# Source: turnbridge/templates/network-policy.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: turnbridge-manager
  namespace: "turnbridge"
  labels:
    app.kubernetes.io/name: turnbridge
    app.kubernetes.io/instance: "turnbridge"
    app.kubernetes.io/component: manager
    app.kubernetes.io/version: "0.1.0"
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: turnbridge
      app.kubernetes.io/instance: "turnbridge"
      app.kubernetes.io/component: manager
  policyTypes: [Ingress]

---
# Source: turnbridge/templates/rbac.yaml
# It has no RoleBinding, so that hosts get none of the permissions of the namespace's default account.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: turnbridge-host
  namespace: "turnbridge"
  labels:
    app.kubernetes.io/name: turnbridge
    app.kubernetes.io/instance: "turnbridge"
    app.kubernetes.io/component: host
    app.kubernetes.io/version: "0.1.0"
automountServiceAccountToken: false
---
# Source: turnbridge/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: turnbridge-worker
  namespace: "turnbridge"
  labels:
    app.kubernetes.io/name: turnbridge
    app.kubernetes.io/instance: "turnbridge"
    app.kubernetes.io/component: worker
    app.kubernetes.io/version: "0.1.0"
---
# Source: turnbridge/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: turnbridge-manager
  namespace: "turnbridge"
  labels:
    app.kubernetes.io/name: turnbridge
    app.kubernetes.io/instance: "turnbridge"
    app.kubernetes.io/component: manager
    app.kubernetes.io/version: "0.1.0"
---
# Source: turnbridge/templates/pools.yaml
# Describes the pool to workers and to the manager. It owns the pool's Leases, and they own the claimed pods.
apiVersion: v1
kind: ConfigMap
metadata:
  name: turnbridge
  namespace: "turnbridge"
  labels:
    app.kubernetes.io/name: turnbridge
    app.kubernetes.io/instance: "turnbridge"
    app.kubernetes.io/component: pool
    app.kubernetes.io/version: "0.1.0"
    turnbridge/pool: turnbridge
data:
  backend: deployment
  minWarm: "2"
  maxWarm: "10"
  scaleDownAfterSeconds: "300"
  leaseSeconds: "300"
---
# Source: turnbridge/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: turnbridge-worker
  namespace: "turnbridge"
  labels:
    app.kubernetes.io/name: turnbridge
    app.kubernetes.io/instance: "turnbridge"
    app.kubernetes.io/component: worker
    app.kubernetes.io/version: "0.1.0"
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: ["turnbridge"], verbs: [get, list, watch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [patch, delete]}
  - {apiGroups: [apps], resources: [deployments], resourceNames: ["turnbridge"], verbs: [get]}
---
# Source: turnbridge/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: turnbridge-manager
  namespace: "turnbridge"
  labels:
    app.kubernetes.io/name: turnbridge
    app.kubernetes.io/instance: "turnbridge"
    app.kubernetes.io/component: manager
    app.kubernetes.io/version: "0.1.0"
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: ["turnbridge"], verbs: [get, list, watch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, delete]}
  - {apiGroups: [apps], resources: [deployments], resourceNames: ["turnbridge"], verbs: [get]}
  - {apiGroups: [apps], resources: [deployments/scale], resourceNames: ["turnbridge"], verbs: [get, patch]}

---
# Source: turnbridge/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: turnbridge-worker
  namespace: "turnbridge"
  labels:
    app.kubernetes.io/name: turnbridge
    app.kubernetes.io/instance: "turnbridge"
    app.kubernetes.io/component: worker
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: turnbridge-worker}
subjects:
  - {kind: ServiceAccount, name: turnbridge-worker, namespace: "turnbridge"}
---
# Source: turnbridge/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: turnbridge-manager
  namespace: "turnbridge"
  labels:
    app.kubernetes.io/name: turnbridge
    app.kubernetes.io/instance: "turnbridge"
    app.kubernetes.io/component: manager
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: turnbridge-manager}
subjects:
  - {kind: ServiceAccount, name: turnbridge-manager, namespace: "turnbridge"}
---
# Source: turnbridge/templates/manager.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: turnbridge-manager
  namespace: "turnbridge"
  labels:
    app.kubernetes.io/name: turnbridge
    app.kubernetes.io/instance: "turnbridge"
    app.kubernetes.io/component: manager
    app.kubernetes.io/version: "0.1.0"
spec:
  replicas: 1
  revisionHistoryLimit: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: turnbridge
      app.kubernetes.io/instance: "turnbridge"
      app.kubernetes.io/component: manager
  template:
    metadata:
      labels:
        app.kubernetes.io/name: turnbridge
        app.kubernetes.io/instance: "turnbridge"
        app.kubernetes.io/component: manager
    spec:
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      serviceAccountName: turnbridge-manager
      containers:
        - name: manager
          image: turnbridge-worker:0.1.0
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          args:
            - manage
          env:
            - {name: TURNBRIDGE_LOG, value: worker_proxy=info}
            - {name: TURNBRIDGE_POOLS, value: "turnbridge"}
          resources:
            limits:
              cpu: 500m
              memory: 256Mi
            requests:
              cpu: 10m
              memory: 32Mi

---
# Source: turnbridge/templates/pools.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: turnbridge
  namespace: "turnbridge"
  labels:
    app.kubernetes.io/name: turnbridge
    app.kubernetes.io/instance: "turnbridge"
    app.kubernetes.io/component: host
    app.kubernetes.io/version: "0.1.0"
spec:
  # No `replicas`: the manager sets it.
  revisionHistoryLimit: 2
  strategy: {rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}}
  selector:
    matchLabels:
      turnbridge/pool: turnbridge
      turnbridge/state: standby
  template:
    metadata:
      labels:
        app.kubernetes.io/name: turnbridge
        app.kubernetes.io/instance: "turnbridge"
        app.kubernetes.io/component: host
        turnbridge/pool: turnbridge
        turnbridge/state: standby
    spec:
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      serviceAccountName: turnbridge-host
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 30
      containers:
        - name: host
          image: turnbridge-host:0.1.0
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          args:
            - --tls-dir=/turnbridge/tls
            - --state-dir=/turnbridge/state
            - --workspace-root=/workspace
            - --scratch-root=/scratch
            - --drain-seconds=25
            - --command-writable=/dev/shm
          env:
            - name: AGENT_HOST_POD_UID
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
          ports: [{name: https, containerPort: 8088}]
          # The startup probe makes a new pod claimable within a second, so that the readiness probe can be infrequent.
          # There is no liveness probe: a restarted host refuses every run.
          startupProbe: {tcpSocket: {port: https}, periodSeconds: 1, failureThreshold: 120}
          readinessProbe: {httpGet: {scheme: HTTPS, port: https, path: /healthz}, periodSeconds: 10, timeoutSeconds: 5}
          resources:
            limits:
              cpu: "2"
              ephemeral-storage: 20Gi
              memory: 4Gi
            requests:
              cpu: 250m
              ephemeral-storage: 2Gi
              memory: 1Gi
          volumeMounts:
            - {name: tls, mountPath: /turnbridge/tls, readOnly: true}
            - {name: state, mountPath: /turnbridge/state}
            - {name: workspace, mountPath: /workspace}
            - {name: scratch, mountPath: /scratch}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tls
          projected:
            defaultMode: 288 # 0440
            sources:
              - secret: {name: turnbridge-host-tls}
        - {name: state, emptyDir: {}}
        - {name: workspace, emptyDir: {}}
        - {name: scratch, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
