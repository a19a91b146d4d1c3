# A run every night on the cluster of kuberay/raycluster.yaml. docs/deploying.md lists what it needs.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: flobject-nightly
spec:
  schedule: "0 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid  # a store has one writer
  startingDeadlineSeconds: 21600
  jobTemplate:
    spec:
      # A second run would find the bad files known, and end with 0. The next night's resumes whatever is left.
      backoffLimit: 0
      template:
        metadata:
          annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: "false"}
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
          containers:
            - name: submit
              image: flobject-scale:0.1.0
              command: [flobject]
              args:
                - submit
                - --address=http://flobject-head-svc:8265
                # This pod reports how the job ended, even if the cluster never took it or was lost with it.
                - --metrics-push=http://pushgateway.monitoring:9091
                - --metrics-label=store=main
                - --
                - run
                - s3://footage/2026
                - --store=s3://stores/main
                # The job reports its progress.
                - --metrics-push=http://pushgateway.monitoring:9091
                - --metrics-label=store=main
              env:
                - {name: FLOBJECT_LOG_FORMAT, value: json}
                - name: RAY_AUTH_TOKEN
                  valueFrom:
                    secretKeyRef: {name: flobject-ray, key: auth_token}
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              resources:
                requests: {cpu: 100m, memory: 512Mi}
                limits: {memory: 1Gi}
