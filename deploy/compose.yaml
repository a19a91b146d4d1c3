# A small cluster on one machine; docs/deploying.md says how to use it.
# Each secret must be set in the environment, and each port is published on loopback only.
name: flobject

x-s3: &s3
  AWS_ENDPOINT_URL: http://s3:9000
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"
  AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?choose a user name for the S3 server}
  AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?choose a password for the S3 server}

x-confined: &confined
  user: "1000"
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-flobject: &flobject
  <<: *confined
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  init: true
  restart: unless-stopped
  volumes: ["cache:/home/flobject/.cache"]

x-node: &node
  <<: *flobject
  shm_size: 512m
  environment:
    <<: *s3
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?choose a token for the cluster}

services:
  s3:
    <<: *confined
    build:
      context: .
      dockerfile: minio.Dockerfile
    environment:
      MINIO_ROOT_USER: ${AWS_ACCESS_KEY_ID:?}
      MINIO_ROOT_PASSWORD: ${AWS_SECRET_ACCESS_KEY:?}
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    ports: ["127.0.0.1:9000:9000"]
    volumes: ["objects:/data"]

  head:
    <<: *node
    command: >-
      ray start --block --head --port=6379 --num-cpus=0 --dashboard-host=0.0.0.0 --object-store-memory=268435456
    ports: ["127.0.0.1:8265:8265"]
    depends_on: [s3]

  worker:
    <<: *node
    command: ray start --block --address=head:6379 --num-cpus=2 --object-store-memory=268435456
    deploy:
      replicas: 2
    depends_on: [head]

  query:
    <<: *flobject
    command: flobject serve --store s3://stores/main --host 0.0.0.0 --port 8000
    environment:
      <<: *s3
      FLOBJECT_TOKEN: ${FLOBJECT_TOKEN:?choose a token for the query service}
    ports: ["127.0.0.1:8000:8000"]
    depends_on: [s3]

volumes:
  cache:
  objects:
