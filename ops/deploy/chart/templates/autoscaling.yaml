{{- $scaling := .Values.autoscaling }}
{{- $most := max $scaling.maxReplicas .Values.triton.replicas }}
{{- /* A replica takes minutes to start, so one is removed only after a long period of low load. */}}
{{- $behavior := dict "scaleDown" (dict "stabilizationWindowSeconds" 900) }}
{{- if eq $scaling.kind "hpa" }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "sdtriton.metadata" (list . "triton") | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ .Release.Name }}-triton}
  minReplicas: {{ .Values.triton.replicas }}
  maxReplicas: {{ $most }}
  behavior: {{ toJson $behavior }}
  metrics:
    {{- /* Each pipeline reports its device's whole backlog. An adapter would add them up, and an HPA takes the largest. */}}
    {{- range $scaling.pipelines | default (list "") }}
    - type: Pods
      pods:
        metric:
          name: sdtriton_backlog_seconds
          {{- with . }}
          selector:
            matchLabels: {pipeline: {{ quote . }}}
          {{- end }}
        target: {type: AverageValue, averageValue: {{ quote $scaling.backlogSeconds }}}
    {{- end }}
{{- else if eq $scaling.kind "keda" }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "sdtriton.metadata" (list . "triton") | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ .Release.Name }}-triton}
  minReplicaCount: {{ .Values.triton.replicas }}
  maxReplicaCount: {{ $most }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {{ toJson $behavior }}
  triggers:
    - type: metrics-api
      metricType: AverageValue
      metadata:
        url: http://{{ .Release.Name }}-gateway.{{ .Release.Namespace }}.svc:8080/v1/status
        valueLocation: backlog_seconds
        targetValue: {{ quote $scaling.backlogSeconds }}
        authMode: bearer
      authenticationRef: {name: {{ .Release.Name }}-gateway}
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  {{- include "sdtriton.metadata" (list . "gateway") | nindent 2 }}
spec:
  secretTargetRef:
    - {parameter: token, name: {{ include "sdtriton.keySecret" . | quote }}, key: api-key}
{{- end }}
