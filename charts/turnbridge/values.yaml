# Build these from deploy/Containerfile.* and push them where your nodes can pull.
# A digest takes precedence over a tag; the tag defaults to the chart's appVersion.
images:
  host: {repository: turnbridge-host, tag: "", digest: ""}
  # The host with the Copilot runtime, for pools with `copilot: true`.
  hostCopilot: {repository: turnbridge-host-copilot, tag: "", digest: ""}
  worker: {repository: turnbridge-worker, tag: "", digest: ""}
  pullPolicy: IfNotPresent
  pullSecrets: []

# Settings of every pool. An entry in `pools` may override any of them.
host:
  # `deployment`, or `agent-sandbox` if the kubernetes-sigs/agent-sandbox controller is installed.
  backend: deployment
  # Standby pods: `min` while no claim waits, and up to `max` while claims wait. Claimed pods count toward neither.
  warm: {min: 2, max: 10, scaleDownAfterSeconds: 300}
  # How long a run keeps its pod after its worker last renewed the Lease.
  leaseSeconds: 300
  # How long running turns may continue after a pod receives SIGTERM.
  drainSeconds: 25
  # Use images.hostCopilot, which accepts `copilotCredential`.
  copilot: false
  # Overrides fields of images.host, for a pool with its own toolchain.
  image: {}
  # The host needs a few megabytes; the rest is for what the agent builds and runs.
  resources:
    requests: {cpu: 250m, memory: 1Gi, ephemeral-storage: 2Gi}
    limits: {cpu: "2", memory: 4Gi, ephemeral-storage: 20Gi}
  runtimeClassName: ""
  # Run commands even where the kernel cannot confine them fully, because the pod itself is the sandbox
  # (gVisor, Kata). Otherwise such commands are refused.
  podIsSandbox: false
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  podLabels: {}
  podAnnotations: {}
  # A ReadWriteMany claim to mount at /workspace instead of an empty directory. Workers mount it at the same path.
  sharedVolumeClaim: ""
  # Additional host settings, as AGENT_HOST_<FLAG>: value. See `agent-host --help`. Never put a credential here.
  env: {}
  # The same as flags, for those that may be repeated.
  extraArgs: []
  extraVolumes: []
  extraVolumeMounts: []

# The pools, by name. Workers address `default` by the release's full name and the others as <full name>-<name>.
# Set `default: null` to have named pools only.
pools:
  default: {}

tls:
  # `generated`: created at install and kept across upgrades. `cert-manager`: issued and renewed by it.
  # `existing`: your own Secrets.
  mode: generated
  # With `generated`, raise this to issue new certificates from the same certificate authorities, including the gateway's.
  generation: 1
  # With `existing`: each has tls.crt, tls.key, and in ca.crt the certificate authority of the OTHER side.
  # The host's certificate needs the DNS name `agent-host`.
  hostSecret: ""
  workerSecret: ""

# The key from which workers derive turn tokens. Host pods never see it.
tokenKey:
  # Raise this to rotate. The previous key is kept, so runs in progress continue.
  generation: 1
  # Your own Secret instead, with `token-key` (32 bytes or more) and optionally `previous-token-key`.
  existingSecret: ""

workers:
  # The subjects that get the workers' Role, besides the service account <full name>-worker.
  extraSubjects: []
  serviceAccountAnnotations: {}

networkPolicy:
  enabled: true
  # The NetworkPolicy peers that may reach hosts, besides this namespace's pods labelled `turnbridge/worker: <full name>`.
  extraWorkers: []
  # Where hosts may send DNS queries. Add an ipBlock for a node-local cache.
  dns:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: kube-system}}
      podSelector: {matchLabels: {k8s-app: kube-dns}}
  # Port 443 on public addresses.
  publicHttps: true
  # Public address ranges to block as well, such as the cluster's own.
  extraPrivateRanges: []
  # Additional egress rules, such as one for a model inside the cluster.
  extraEgress: []

manager:
  replicas: 1
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {cpu: 500m, memory: 256Mi}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Opens published agents to outside A2A callers.
gateway:
  enabled: false
  # The key in `pools` of the pool that runs its tasks. It may not have a sharedVolumeClaim.
  pool: default
  # The address that agent cards give. Defaults to the Service's.
  publicUrl: ""
  # More than one needs PostgreSQL.
  replicas: 1
  # The agents, by file name without `.yaml`. Changes apply without a restart.
  releases: {}
  # The policy file: issuers, tenants and connections.
  policy: {}
  # Callers that present a token of this cluster. Added to policy.issuers.
  serviceAccountTokens:
    # As in `kubectl get --raw /.well-known/openid-configuration`.
    issuer: https://kubernetes.default.svc.cluster.local
    audience: turnbridge
    # Such as {subject: "system:serviceaccount:ci:builder", tenant: acme, scope: ["runs:submit", observe]}.
    workloads: []
  database:
    # A Secret whose `url` is a postgres:// URL. Without one, SQLite is kept on a volume.
    existingSecret: ""
    volume: {existingClaim: "", size: 5Gi, storageClassName: ""}
  # The certificate that callers see (tls.crt, tls.key). Defaults to the internal one.
  tlsSecret: ""
  # The certificate that hosts see (tls.crt, tls.key). It needs the DNS name <full name>-broker.<namespace>.svc and,
  # without `tlsSecret`, the name that callers use: publicUrl's host or <full name>-gateway.<namespace>.svc.
  # By default cert-manager issues it if that is tls.mode, and otherwise it is generated.
  internalTlsSecret: ""
  # Required with internalTlsSecret: another Secret, with only its certificate authority (ca.crt). Hosts mount this one.
  internalCaSecret: ""
  # The key that signs cards (signing-key.pem). Generated by default.
  signingKeySecret: ""
  # Provider keys and partner tokens, such as [{secretRef: {name: model-keys}}].
  envFrom: []
  # Additional settings, by the names of the variables in `a2a-gateway serve --help`.
  env: {}
  # For its own service account, <full name>-gateway.
  serviceAccountAnnotations: {}
  service: {type: ClusterIP, port: 443, annotations: {}}
  # Who may reach the A2A port, as NetworkPolicy peers. Empty admits all; every call needs a token in any case.
  allowFrom: []
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {cpu: "2", memory: 1Gi}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []

monitoring:
  # Serve metrics on port 9464 of the manager and the gateway, and install the objects that are enabled below.
  enabled: false
  # Also on every host pod. Turns, tokens and tool calls are counted without it.
  hosts: false
  # Who may reach that port, as NetworkPolicy peers.
  scrapeFrom:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
  # These two need the Prometheus operator.
  podMonitor: true
  rules: true
  # A ConfigMap for Grafana's sidecar.
  dashboard: true
  # The labels by which your Prometheus and Grafana find them.
  labels: {}
  traces:
    # An OTLP/HTTP collector, such as http://collector.monitoring.svc:4318. It does not need `enabled`.
    endpoint: ""
    # The same as NetworkPolicy peers, which hosts may then reach on the endpoint's port.
    collector: []

# Replaces the name that every object's name starts with.
fullnameOverride: ""
