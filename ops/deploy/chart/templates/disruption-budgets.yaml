{{- range list "triton" "gateway" }}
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
