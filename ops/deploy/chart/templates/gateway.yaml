{{- $secret := .Values.store.existingSecret -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "sdtriton.metadata" (list . "gateway") | nindent 2 }}
  annotations:
    sdtriton/replicas: {{ include "sdtriton.askedReplicas" (list . "gateway") | quote }}
spec:
  replicas: {{ include "sdtriton.replicas" (list . "gateway") }}
  progressDeadlineSeconds: 7200
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "sdtriton.selector" (list . "gateway") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "sdtriton.selector" (list . "gateway") | nindent 8 }}
        sdtriton/store: {{ ternary "volume" "database" (empty $secret) }}
      annotations:
        # A pod reads the key when it starts.
        {{- $key := .Values.apiKey.value }}
        {{- with .Values.apiKey.existingSecret }}
        {{- $key = dig "data" "api-key" "" (lookup "v1" "Secret" $.Release.Namespace .) }}
        {{- end }}
        checksum/key: {{ sha256sum $key | trunc 8 | quote }}
        {{- if $secret }}
        checksum/store: {{ dig "data" dict (lookup "v1" "Secret" .Release.Namespace $secret) | toJson | sha256sum | trunc 8 | quote }}
        {{- end }}
    spec:
      {{- include "sdtriton.pod" . | nindent 6 }}
      {{- include "sdtriton.grace" . | nindent 6 }}
      nodeSelector: {{ toJson .Values.gateway.nodeSelector }}
      tolerations: {{ toJson .Values.gateway.tolerations }}
      {{- if not $secret }}
      # Processes can share a SQLite file only on one machine. So the pods all run on the node that has the volume.
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  {{- include "sdtriton.selector" (list . "gateway") | nindent 18 }}
                  sdtriton/store: volume
      volumes:
        - name: store
          persistentVolumeClaim:
            claimName: {{ .Values.store.volume.existingClaim | default (print .Release.Name "-store") | quote }}
      {{- end }}
      containers:
        - name: gateway
          {{- include "sdtriton.container" . | nindent 10 }}
          command:
            - ops
            - gateway
            - --host=0.0.0.0
            - --service=grpc://{{ .Release.Name }}-triton:8001
            - --keep-jobs={{ .Values.store.keepHours }}
            - --store-size={{ .Values.store.sizeGb }}
            {{- if .Values.gateway.logPrompts }}
            - --log-prompts
            {{- end }}
          # The store is named in the environment, so that `kubectl exec ... ops keys` finds it.
          env:
            {{- include "sdtriton.key" . | nindent 12 }}
            {{- include "sdtriton.env" . | nindent 12 }}
            {{- if $secret }}
            {{- /* Named one by one, so that a pod doesn't start without them. */}}
            {{- range list "SDTRITON_DATABASE" "SDTRITON_STORAGE" }}
            - name: {{ . }}
              valueFrom:
                secretKeyRef: {name: {{ quote $secret }}, key: {{ . }}}
            {{- end }}
          envFrom:
            - secretRef: {name: {{ quote $secret }}}
            {{- else }}
            - {name: SDTRITON_STATE, value: /srv/store/state}
          volumeMounts:
            - {name: store, mountPath: /srv/store}
            {{- end }}
          ports:
            - {name: api, containerPort: 8080}
          # Even with no Triton ready, since a 503 with Retry-After serves a caller better than a closed port.
          readinessProbe:
            httpGet: {path: /health/live, port: api}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health/live, port: api}
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # New connections still arrive for a moment after a pod is told to stop.
            preStop:
              exec: {command: [sleep, "5"]}
          resources: {{ toJson .Values.gateway.resources }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "sdtriton.metadata" (list . "gateway") | nindent 2 }}
spec:
  type: {{ .Values.gateway.serviceType }}
  # AWS makes no load balancer for a service with any other session affinity.
  sessionAffinity: None
  selector:
    {{- include "sdtriton.selector" (list . "gateway") | nindent 4 }}
  ports:
    - {name: api, port: 8080}
