# The web page and the HTTP API, on a store in a bucket. docs/deploying.md lists what it needs.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: flobject-server
spec:
  replicas: 3
  selector:
    matchLabels: {app.kubernetes.io/name: flobject-server}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: flobject-server}
    spec:
      serviceAccountName: flobject-server  # its role only needs to read
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: flobject-server}
      containers:
        - name: server
          image: flobject-scale:0.1.0
          command: [flobject]
          args:
            - serve
            - --store=s3://stores/main
            - --host=0.0.0.0
            - --port=8000
            - --set=search.cache_gb=20  # a pod cannot see its volume's limit, and is evicted beyond it
          env:
            - {name: FLOBJECT_LOG_FORMAT, value: json}
            - name: FLOBJECT_TOKEN
              valueFrom:
                secretKeyRef: {name: flobject-server, key: token}
          envFrom:
            - secretRef: {name: flobject-s3, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          # It answers only once it has loaded its models and compiled its kernels.
          startupProbe:
            httpGet: {path: /api/health, port: http}
            periodSeconds: 5
            failureThreshold: 120
          # A restart cannot mend the store, so only readiness depends on that.
          livenessProbe:
            httpGet: {path: /api/health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /api/ready, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop:  # requests still arrive while the Service learns that the pod is going
              exec: {command: [sleep, "10"]}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          resources:
            requests: {cpu: "4", memory: 6Gi, ephemeral-storage: 30Gi}
            limits: {cpu: "4", memory: 6Gi}
          volumeMounts:
            - {name: cache, mountPath: /home/flobject/.cache}
      volumes:
        - name: cache
          emptyDir: {sizeLimit: 30Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: flobject-server
spec:
  type: ClusterIP
  sessionAffinity: ClientIP  # an upload is kept by the replica that took it
  selector: {app.kubernetes.io/name: flobject-server}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: flobject-server
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow  # or an outage of the store would hold up every drain
  selector:
    matchLabels: {app.kubernetes.io/name: flobject-server}
