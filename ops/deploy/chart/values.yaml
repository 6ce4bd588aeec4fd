# The image built from sdtriton's Dockerfile. Give each build a new tag, since engines are cached by the tag.
image: sdtriton:local
imagePullSecrets: []
# The hardware to run on: cuda or cpu.
target: cuda

export:
  # The model to export in the cluster: a Hugging Face id, or `demo`.
  model: stable-diffusion-v1-5/stable-diffusion-v1-5
  # More flags for `ops export`, such as [--max-size, 768x768].
  flags: []
  # A Hugging Face token, for a gated model.
  hfToken: ""
  # When `ops deploy kubernetes` uploads a repository of yours instead, it sets this to the repository's fingerprint.
  upload: ""
  resources:
    requests: {cpu: "1", memory: 12Gi}
  # Where the export job runs. For the cpu target, the default is wherever Triton runs.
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
  # With autoscaling, this is the minimum.
  replicas: 2
  # A count from `kubectl scale` stays until `replicas` or this changes. `ops deploy kubernetes --replicas` sets it.
  replicasSetAt: ""
  gpus: 1
  maxWait: 60
  sharedMemory: 2Gi
  # The time allowed to load the model and calibrate. The export and the engine build come first, and have no limit.
  startupMinutes: 30
  # A rollout starts a new replica before it stops an old one. If no device is spare for that, set false:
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
  logPrompts: false
  resources:
    requests: {cpu: 200m, memory: 512Mi}
  nodeSelector: {}
  tolerations: []

# Where the gateways keep jobs, pictures and keys.
store:
  # A secret of yours with SDTRITON_DATABASE, SDTRITON_STORAGE and the bucket's AWS_* variables. With it, gateways run on
  # any nodes. Without it, they share a volume and so a node.
  existingSecret: ""
  # The most that stored jobs may take, and how long each is kept.
  sizeGb: 20
  keepHours: 168
  volume:
    # Use block storage, such as a cloud's disks. SQLite is not safe on every network file system.
    storageClass: ""
    existingClaim: ""

# More variables for the gateway and Triton, such as {OTEL_EXPORTER_OTLP_ENDPOINT: "http://collector:4318"}.
env: {}

apiKey:
  # If neither of these is set, a random key is generated and kept.
  value: ""
  # A secret of yours, with the key under `api-key`.
  existingSecret: ""

networkPolicy:
  enabled: true
  # Pods in this namespace may read Triton's metrics.
  monitoringNamespace: monitoring

podMonitor:
  # true or false. `auto` makes one if the cluster has the Prometheus Operator.
  enabled: auto
  # The labels by which your Prometheus selects PodMonitors, such as {release: kube-prometheus-stack}.
  labels: {}

autoscaling:
  # none; keda, which asks the gateway; or hpa, which needs an adapter that serves sdtriton_backlog_seconds.
  kind: none
  maxReplicas: 4
  # The target backlog for each replica. Keep it well under maxWait, where a server starts to reject requests.
  backlogSeconds: 15
  # The pipelines' names, for hpa. `ops deploy kubernetes` sets this when it uploads a repository of several.
  pipelines: []
