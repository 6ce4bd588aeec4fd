{{- /* Gateways that share a volume can only move together, so a budget for them would keep a node from draining. */}}
{{- range ternary (list "triton") (list "triton" "gateway") (empty .Values.store.existingSecret) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "sdtriton.metadata" (list $ .) | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "sdtriton.selector" (list $ .) | nindent 6 }}
{{- end }}
