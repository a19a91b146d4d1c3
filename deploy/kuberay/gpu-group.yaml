# Adds a group of GPU nodes to raycluster.yaml. Its CPU workers go on beside them.
#   kubectl patch raycluster flobject --type json --patch-file deploy/kuberay/gpu-group.yaml
- op: add
  path: /spec/workerGroupSpecs/-
  value:
    groupName: gpu
    replicas: 0
    minReplicas: 0
    maxReplicas: 4
    rayStartParams: {object-store-memory: "536870912"}
    template:
      spec:
        serviceAccountName: flobject-worker
        automountServiceAccountToken: false
        securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
        tolerations:
          - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
        containers:
          - name: worker
            image: flobject-scale:0.1.0-gpu  # built with EXTRAS="[gpu]"
            securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
            env:
              - {name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64}  # where GKE mounts the driver
            envFrom:
              - secretRef: {name: flobject-s3, optional: true}
            # KubeRay tells Ray of the GPUs in `limits`.
            resources:
              requests: {cpu: "7", memory: 24Gi, nvidia.com/gpu: "1"}
              limits: {cpu: "7", memory: 24Gi, nvidia.com/gpu: "1"}
