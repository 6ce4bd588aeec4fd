{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "sdtriton.metadata" (list . "triton") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "sdtriton.selector" (list . "triton") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "sdtriton.selector" (list . "gateway") | nindent 14 }}
      ports:
        - port: 8001
    {{- with .Values.networkPolicy.monitoringNamespace }}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote . }}}
      ports:
        - port: 8002
    {{- end }}
{{- end }}
