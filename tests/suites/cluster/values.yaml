# What the local cluster needs: its own images, and requests small enough for 50 pods on one node.
images:
  host: {repository: localhost/turnbridge-host, tag: test}
  hostCopilot: {repository: localhost/turnbridge-host-copilot, tag: test}
  worker: {repository: localhost/turnbridge-worker, tag: test}
  pullPolicy: Never
host:
  # A fixed size, so that a test can tell when its pool is full.
  warm: {min: 2, max: 2}
  resources:
    requests: {cpu: 10m, memory: 16Mi, ephemeral-storage: 1Mi}
