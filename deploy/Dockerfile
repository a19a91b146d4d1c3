# From the project's folder: docker build --file deploy/Dockerfile --tag flobject-scale .
# For NVIDIA GPUs, add: --build-arg EXTRAS="[gpu]"
FROM python:3.11-slim

# KubeRay's health checks call wget.
RUN apt-get update && apt-get install --yes --no-install-recommends wget && rm -rf /var/lib/apt/lists/*

ARG EXTRAS=""
COPY pyproject.toml constraints.txt README.md /source/
COPY flobject_scale /source/flobject_scale
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source${EXTRAS}" && rm -r /source
COPY jobs /opt/flobject/jobs

RUN useradd --create-home --uid 1000 flobject
USER 1000
WORKDIR /home/flobject
ENV HOME=/home/flobject RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
# A Ray head asks three cloud metadata services where it runs, unless it finds this file.
RUN echo '{}' > ray_bootstrap_config.yaml && mkdir .cache

CMD ["flobject", "--help"]
