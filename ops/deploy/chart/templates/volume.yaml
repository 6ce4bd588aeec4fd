{{- if not .Values.models.existingClaim }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "sdtriton.metadata" (list . "models") | nindent 2 }}
  annotations:
    # It may hold the only copy of an upload, and hours of builds. An install under the same name reuses it.
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ .Values.models.accessMode }}]
  {{- with .Values.models.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .Values.models.size }}}
{{- end }}
