# A standing cluster for `flobject submit`. docs/deploying.md lists the image, secrets and accounts that it needs.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: flobject
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token, secretName: flobject-ray}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2  # only when this is set does KubeRay keep a stopped node's pod from restarting
    idleTimeoutSeconds: 60
    securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
  headGroupSpec:
    serviceType: ClusterIP
    # The driver runs here, so the head stays off spot nodes and takes no tasks.
    rayStartParams: {num-cpus: "0", object-store-memory: "536870912"}
    template:
      metadata:
        annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: "false"}
      spec:
        serviceAccountName: flobject-head
        securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
        containers:
          - name: head
            image: flobject-scale:0.1.0
            securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
            envFrom:
              - secretRef: {name: flobject-s3, optional: true}
            resources:
              requests: {cpu: "2", memory: 8Gi}
              limits: {cpu: "2", memory: 8Gi}
  workerGroupSpecs:
    - groupName: spot
      replicas: 0
      minReplicas: 0
      maxReplicas: 32
      rayStartParams: {object-store-memory: "536870912"}
      template:
        spec:
          # KubeRay lets the head's account change pods. Workers decode untrusted files, and get no such rights.
          serviceAccountName: flobject-worker
          automountServiceAccountToken: false
          securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
          # GKE's label for spot nodes. EKS has eks.amazonaws.com/capacityType: SPOT.
          nodeSelector: {cloud.google.com/gke-spot: "true"}
          tolerations:
            - {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
          containers:
            - name: worker
              image: flobject-scale:0.1.0
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              envFrom:
                - secretRef: {name: flobject-s3, optional: true}
              resources:
                requests: {cpu: "8", memory: 16Gi}
                limits: {cpu: "8", memory: 16Gi}
