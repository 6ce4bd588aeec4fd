{{/* These helpers read the objects that the cluster has now. Under `helm template`, it has none. */}}

{{/* Takes the root and `triton` or `gateway`. Gives that deployment as JSON. */}}
{{- define "sdtriton.live" -}}
{{- $release := (index . 0).Release -}}
{{- lookup "apps/v1" "Deployment" $release.Namespace (print $release.Name "-" (index . 1)) | toJson }}
{{- end }}

{{/* Gives the replica count that the values ask for. A deployment keeps it as an annotation, so that the next deploy sees a change. */}}
{{- define "sdtriton.askedReplicas" -}}
{{- $root := index . 0 -}}
{{- $part := get $root.Values (index . 1) -}}
{{- $scaler := ternary $root.Values.autoscaling.kind "none" (eq (index . 1) "triton") -}}
{{- printf "%d, autoscaling %s %s" (int $part.replicas) $scaler $part.replicasSetAt | trim }}
{{- end }}

{{/*
The count that an autoscaler or `kubectl scale` has set stays, until the values ask for another. It is written out
even under an autoscaler, since a field that Helm stops giving goes back to its default, which is 1.
*/}}
{{- define "sdtriton.replicas" -}}
{{- $root := index . 0 -}}
{{- $asked := int (get $root.Values (index . 1)).replicas -}}
{{- $live := include "sdtriton.live" . | fromJson -}}
{{- $now := int (dig "spec" "replicas" 0 $live) -}}
{{- if and (eq (index . 1) "triton") (ne $root.Values.autoscaling.kind "none") -}}
  {{- if $live }}{{ max $now $asked }}{{ end -}}
{{- else if and $now (eq (dig "metadata" "annotations" "sdtriton/replicas" "" $live) (include "sdtriton.askedReplicas" .)) -}}
  {{- $now -}}
{{- else -}}
  {{- $asked -}}
{{- end -}}
{{- end }}

{{/* With no spare device, a rollout begins by stopping a replica. So it is paused until its export exists. */}}
{{- define "sdtriton.paused" -}}
{{- if and (not .Values.triton.spareDevice) (include "sdtriton.live" (list . "triton") | fromJson) }}true{{ end }}
{{- end }}
