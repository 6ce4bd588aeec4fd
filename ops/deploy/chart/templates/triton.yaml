{{- $triton := .Values.triton }}
{{- $resources := deepCopy $triton.resources }}
{{- $tolerations := $triton.tolerations }}
{{- if eq .Values.target "cuda" }}
{{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" $triton.gpus)) }}
{{- $tolerations = append $tolerations (dict "key" "nvidia.com/gpu" "operator" "Exists") }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "sdtriton.metadata" (list . "triton") | nindent 2 }}
  annotations:
    sdtriton/replicas: {{ include "sdtriton.askedReplicas" (list . "triton") | quote }}
    sdtriton/export: {{ include "sdtriton.folder" . | base | quote }}
spec:
  {{- with include "sdtriton.replicas" (list . "triton") }}
  replicas: {{ . }}
  {{- end }}
  {{- if include "sdtriton.paused" . }}
  paused: true
  {{- end }}
  # A first rollout waits for a download, an export and a build.
  progressDeadlineSeconds: 7200
  strategy:
    rollingUpdate:
      maxSurge: {{ ternary 1 0 $triton.spareDevice }}
      maxUnavailable: {{ ternary 0 1 $triton.spareDevice }}
  selector:
    matchLabels:
      {{- include "sdtriton.selector" (list . "triton") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "sdtriton.selector" (list . "triton") | nindent 8 }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
    spec:
      {{- include "sdtriton.pod" . | nindent 6 }}
      {{- include "sdtriton.grace" . | nindent 6 }}
      nodeSelector: {{ toJson $triton.nodeSelector }}
      tolerations: {{ toJson $tolerations }}
      {{- with $triton.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      initContainers:
        - name: prepare
          {{- include "sdtriton.container" . | nindent 10 }}
          {{- $script := .Files.Get "scripts/prepare.sh" }}
          command: {{ include "sdtriton.command" (list "sh" "-c" $script "prepare" (include "sdtriton.folder" .) .Values.target "/srv/pod/models") }}
          resources: {{ toJson $resources }}
          volumeMounts:
            - {name: models, mountPath: /srv/volume}
            - {name: pod, mountPath: /srv/pod}
      containers:
        - name: triton
          {{- include "sdtriton.container" . | nindent 10 }}
          command: [ops, serve, --repository=/srv/pod/models, --host=0.0.0.0, --triton-host=0.0.0.0, "--max-wait={{ $triton.maxWait }}"]
          env:
            {{- include "sdtriton.key" . | nindent 12 }}
            {{- include "sdtriton.env" . | nindent 12 }}
            # The pod's own gateway only answers its probes, so its store holds nothing.
            - {name: SDTRITON_STATE, value: /srv/pod/state}
          ports:
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
            - {name: api, containerPort: 8080}
          # The pod's own gateway knows when Triton is still timing its device, restarting or draining.
          startupProbe:
            httpGet: {path: /health/ready, port: api}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ mul 12 $triton.startupMinutes }}
          readinessProbe:
            httpGet: {path: /health/ready, port: api}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health/live, port: api}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson $resources }}
          volumeMounts:
            - {name: models, mountPath: /srv/volume, readOnly: true}
            - {name: pod, mountPath: /srv/pod}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        {{- include "sdtriton.volume" . | nindent 8 }}
        - {name: pod, emptyDir: {}}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: {{ quote $triton.sharedMemory }}}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "sdtriton.metadata" (list . "triton") | nindent 2 }}
spec:
  # Headless: the gateway picks a pod for each job.
  clusterIP: None
  selector:
    {{- include "sdtriton.selector" (list . "triton") | nindent 4 }}
  ports:
    - {name: grpc, port: 8001}
    - {name: metrics, port: 8002}
