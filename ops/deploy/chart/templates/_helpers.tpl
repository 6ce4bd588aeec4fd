{{- define "sdtriton.selector" -}}
app.kubernetes.io/name: sdtriton
app.kubernetes.io/instance: {{ (index . 0).Release.Name | quote }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{- define "sdtriton.metadata" -}}
{{- $root := index . 0 -}}
name: {{ $root.Release.Name }}-{{ index . 1 }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "sdtriton.selector" . | nindent 2 }}
{{- end }}

{{/* Each export has a folder of its own, so the old pods keep theirs during a rollout. */}}
{{- define "sdtriton.folder" -}}
{{- $export := .Values.export -}}
/srv/volume/{{ list .Values.image .Values.target $export.model $export.flags $export.upload | toJson | sha256sum | trunc 12 }}
{{- end }}

{{/* Kubernetes reads $(NAME) in a command as a variable. */}}
{{- define "sdtriton.command" -}}
{{- . | toStrings | toJson | replace "$" "$$" }}
{{- end }}

{{- define "sdtriton.keySecret" -}}
{{- .Values.apiKey.existingSecret | default (print .Release.Name "-key") }}
{{- end }}

{{- define "sdtriton.key" -}}
- name: SDTRITON_API_KEY
  valueFrom:
    secretKeyRef: {name: {{ include "sdtriton.keySecret" . | quote }}, key: api-key}
{{- end }}

{{- define "sdtriton.env" -}}
{{- range $name, $value := .Values.env }}
- {name: {{ quote $name }}, value: {{ toString $value | replace "$" "$$" | quote }}}
{{- end }}
{{- end }}

{{- define "sdtriton.pod" -}}
automountServiceAccountToken: false
# Service links would set variables such as SDTRITON_GATEWAY_PORT.
enableServiceLinks: false
# This lets the pod's first process reap the processes that a restart of Triton leaves behind.
shareProcessNamespace: true
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
securityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "sdtriton.container" -}}
image: {{ .Values.image | quote }}
# This lets `kubectl describe pod` say why a container could not start.
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "sdtriton.volume" -}}
- name: models
  persistentVolumeClaim:
    claimName: {{ .Values.models.existingClaim | default (print .Release.Name "-models") | quote }}
{{- end }}

{{/* An admitted request ends within maxWait, unless it found the server idle or is one of several images. */}}
{{- define "sdtriton.grace" -}}
terminationGracePeriodSeconds: {{ add (int .Values.triton.maxWait) 600 }}
{{- end }}

{{/* For a CPU, export picks each graph's engine by timing them, so by default it runs on Triton's nodes. */}}
{{- define "sdtriton.exportNodes" -}}
{{- $otherwise := ternary .Values.triton (dict "nodeSelector" dict "tolerations" list) (eq .Values.target "cpu") -}}
nodeSelector: {{ .Values.export.nodeSelector | default $otherwise.nodeSelector | toJson }}
tolerations: {{ .Values.export.tolerations | default $otherwise.tolerations | toJson }}
{{- end }}

{{/* A namespace with a quota rejects a container that doesn't state its resources. */}}
{{- define "sdtriton.smallResources" -}}
resources:
  requests: {cpu: 10m, memory: 32Mi}
  limits: {cpu: 500m, memory: 256Mi}
{{- end }}
