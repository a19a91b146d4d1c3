# Has the Prometheus Operator scrape each replica of kubernetes/server.yaml, with its token.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: flobject-server
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: flobject-server}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      authorization:
        credentials: {name: flobject-server, key: token}
