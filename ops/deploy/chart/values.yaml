# Built from sdtriton's Dockerfile. Give each build a new tag, since engines are kept by it.
image: sdtriton:local
imagePullSecrets: []
# cuda or cpu
target: cuda

export:
  # A Hugging Face id, or `demo`.
  model: stable-diffusion-v1-5/stable-diffusion-v1-5
  # More flags for `ops export`, such as [--max-size, 768x768].
  flags: []
  # For a gated model.
  hfToken: ""
  # Set by `ops deploy kubernetes` when it sends a repository of yours instead: that repository's fingerprint.
  upload: ""
  resources:
    requests: {cpu: "1", memory: 12Gi}
  # For the cpu target, Triton's unless given.
  nodeSelector: {}
  tolerations: []

models:
  size: 100Gi
  storageClass: ""
  # ReadWriteOnce will do if the cluster has one node.
  accessMode: ReadWriteMany
  existingClaim: ""
  # Most drivers don't apply fsGroup to a ReadWriteMany volume. With this, a container runs as root to give the volume's
  # top folder to user 1000. `ops deploy kubernetes` sets it if the chart's own volume turns out to need it.
  takeOwnership: false

triton:
  # With autoscaling, the fewest.
  replicas: 2
  # A count from `kubectl scale` stays until `replicas` or this changes. `ops deploy kubernetes --replicas` sets it.
  replicasSetAt: ""
  gpus: 1
  maxWait: 60
  sharedMemory: 2Gi
  # To load the model and time the device. The export and the engines' build come before, and have no limit.
  startupMinutes: 30
  # A rollout starts a new replica before it stops an old one. With no device to spare for that, say false:
  # an old one then stops first, though not before the new export exists.
  spareDevice: true
  resources:
    requests: {cpu: "2", memory: 12Gi}
  nodeSelector: {}
  tolerations: []
  runtimeClassName: ""

gateway:
  replicas: 2
  replicasSetAt: ""
  serviceType: ClusterIP
  resources:
    requests: {cpu: 200m, memory: 512Mi}
  nodeSelector: {}
  tolerations: []

apiKey:
  # With neither, one is made at random and kept.
  value: ""
  # A secret of yours, with the key under `api-key`.
  existingSecret: ""

networkPolicy:
  enabled: true
  # Its pods may read Triton's metrics.
  monitoringNamespace: monitoring

podMonitor:
  # true or false. `auto` makes one if the cluster has the Prometheus Operator.
  enabled: auto
  # What your Prometheus selects them by, such as {release: kube-prometheus-stack}.
  labels: {}

autoscaling:
  # none; keda, which asks the gateway; or hpa, which needs an adapter that serves sdtriton_backlog_seconds.
  kind: none
  maxReplicas: 4
  # For each replica. Keep it well under maxWait, since a full server refuses rather than let its backlog grow.
  backlogSeconds: 15
  # For hpa. Set by `ops deploy kubernetes` when it sends a repository of several pipelines: their names.
  pipelines: []
