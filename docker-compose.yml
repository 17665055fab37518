# Put POSTGRES_PASSWORD and CERTMARK_API_KEY in .env; docs/service.md has the commands.
# Any other CERTMARK_ or AWS_ setting in .env reaches the API and the workers.
name: certmark

x-cluster: &cluster
  CERTMARK_DATABASE_URL: ${CERTMARK_DATABASE_URL:-postgresql://certmark@postgres/certmark}
  PGPASSWORD: ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD in .env}
  CERTMARK_BROKER_URL: ${CERTMARK_BROKER_URL:-redis://redis}
  CERTMARK_BLOB_URL: ${CERTMARK_BLOB_URL:-/blobs}
  # The API's volume is here. Anywhere else, its signing key would go with the container.
  CERTMARK_DATA: /data

# Workers open users' files, so they get none of the keys in .env. An empty setting is unset.
x-keyless: &keyless
  <<: *cluster
  CERTMARK_API_KEY: ""
  CERTMARK_SIGNING_KEY: ""
  CERTMARK_WATCH_API_KEY: ""
  CERTMARK_MLFLOW_WEBHOOK_SECRET: ""

x-service: &service
  build:
    context: .
    target: cpu
  env_file:
    - path: .env
      required: false
  init: true
  restart: unless-stopped
  # The API gives requests 20 seconds to end, and a worker needs less.
  stop_grace_period: 30s
  depends_on:
    postgres:
      condition: service_healthy
    redis:
      condition: service_healthy

x-worker: &worker
  <<: *service
  command: [worker]
  environment:
    <<: *keyless
    CERTMARK_DEVICE: cpu
  volumes: ["blobs:/blobs"]
  healthcheck:
    test: [CMD, certmark, worker, --check]
    interval: 60s
    timeout: 30s
    start_period: 60s

services:
  api:
    <<: *service
    command: [serve, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: *cluster
      CERTMARK_API_KEY: ${CERTMARK_API_KEY:?Set CERTMARK_API_KEY in .env}
    ports: ["127.0.0.1:8000:8000"]
    # The signing key is in /data, which no worker mounts.
    volumes: ["keys:/data", "blobs:/blobs"]
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request; urllib.request.urlopen("http://127.0.0.1:8000/readyz")
      interval: 10s
      timeout: 10s
      start_period: 30s

  worker: *worker

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build:
      context: .
      target: cuda
    environment:
      <<: *keyless
      CERTMARK_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: certmark
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD in .env}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, certmark]
      interval: 5s

  redis:
    image: redis:7
    restart: unless-stopped
    # Its messages say only "look for work", so there is nothing to keep.
    command: [redis-server, --save, ""]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 5s

volumes:
  blobs:
  keys:
  postgres:
