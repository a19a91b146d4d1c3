# The S3 server of compose.yaml. MinIO has withdrawn its own images, so this installs conda-forge's build.
FROM mambaorg/micromamba:2

USER root
RUN micromamba create --yes --prefix /opt/minio --channel conda-forge minio-server=2025.01.20.14.49.07 \
    && micromamba clean --all --yes
# A new volume takes its owner and its first contents from here. Each folder becomes a bucket.
RUN install --directory --owner 1000 /data /data/footage /data/stores

USER 1000
ENTRYPOINT ["/opt/minio/bin/minio", "--certs-dir", "/tmp/certs", "server", "/data"]
