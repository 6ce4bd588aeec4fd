{{- if not (or .Values.store.existingSecret .Values.store.volume.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "sdtriton.metadata" (list . "store") | nindent 2 }}
  annotations:
    # It holds the keys, and jobs that callers have not collected. An install under the same name reuses it.
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.store.volume.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    # Beside the jobs, it holds pictures that responses link to, and the database's own overhead.
    requests: {storage: {{ printf "%dGi" (add (int (ceil .Values.store.sizeGb)) 5) }}}
{{- end }}
