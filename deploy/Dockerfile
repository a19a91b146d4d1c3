# From the project's folder: docker build --file deploy/Dockerfile --tag flobject-scale .
# For NVIDIA GPUs, add: --build-arg EXTRAS="[gpu]"
# BASE is any Debian image with pip and Python 3.11, from 3.11.5 on, which constraints.txt is pinned for.
ARG BASE=docker.io/library/python:3.11-slim
FROM ${BASE}

# KubeRay's health checks call wget.
RUN apt-get update && apt-get install --yes --no-install-recommends wget && rm -rf /var/lib/apt/lists/*

# The libraries are installed for an empty package first, so that a change of code leaves their large layer alone.
ARG EXTRAS=""
COPY pyproject.toml constraints.txt /source/
RUN mkdir /source/flobject_scale && touch /source/README.md /source/flobject_scale/__init__.py \
    && pip install --no-cache-dir --constraint /source/constraints.txt "/source${EXTRAS}"
COPY README.md /source/
COPY flobject_scale /source/flobject_scale
RUN pip install --no-cache-dir --no-deps --force-reinstall /source && rm -r /source
COPY jobs /opt/flobject/jobs

RUN useradd --create-home --uid 1000 flobject
USER 1000
WORKDIR /home/flobject
# With its statistics off, a Ray head still posts one report to say so. Here that goes to a closed port on loopback.
ENV HOME=/home/flobject RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
# A Ray head asks three cloud metadata services where it runs, unless it finds this file.
RUN echo '{}' > ray_bootstrap_config.yaml && mkdir .cache

CMD ["flobject", "--help"]
