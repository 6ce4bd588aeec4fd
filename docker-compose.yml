# With a GPU:    docker compose up
# Without:       docker compose --profile cpu up
# Another model: SDTRITON_EXPORT_FLAGS="--model demo" docker compose up
name: sdtriton

x-container: &container
  image: sdtriton:local
  pull_policy: never
  init: true
  user: "1000:1000"
  volumes:
    - models:/srv/sdtriton/models
    - cache:/var/cache/sdtriton

x-export: &export
  <<: *container
  build: .
  restart: "no"
  environment:
    HF_TOKEN:

x-serve: &serve
  <<: *container
  # Every address inside the container; `ports` says who can reach it.
  command: [ops, serve, --host, 0.0.0.0, --no-auth, --triton-host, 0.0.0.0]
  environment:
    # Required of callers, if it is set.
    SDTRITON_API_KEY:
  ports:
    - 127.0.0.1:${SDTRITON_API_PORT:-8080}:8080
    - 127.0.0.1:${SDTRITON_HTTP_PORT:-8000}:8000
    - 127.0.0.1:${SDTRITON_GRPC_PORT:-8001}:8001
    - 127.0.0.1:${SDTRITON_METRICS_PORT:-8002}:8002
  shm_size: 2gb
  restart: unless-stopped
  # The server answers what it has accepted first, which takes up to --max-wait.
  stop_grace_period: 90s
  healthcheck:
    test: [CMD, ops, status]
    interval: 15s
    timeout: 15s
    retries: 4
    start_period: 10m

x-gpu: &gpu
  # The empty name makes these the default, until another profile is asked for.
  profiles: ["", gpu]
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            count: all
            capabilities: [gpu]

services:
  export:
    <<: [*export, *gpu]
    command: ops export --target cuda ${SDTRITON_EXPORT_FLAGS:-}
  triton:
    <<: [*serve, *gpu]
    depends_on:
      export:
        condition: service_completed_successfully

  export-cpu:
    <<: *export
    profiles: [cpu]
    command: ops export --target cpu ${SDTRITON_EXPORT_FLAGS:-}
  triton-cpu:
    <<: *serve
    profiles: [cpu]
    depends_on:
      export-cpu:
        condition: service_completed_successfully

volumes:
  models:
  cache:
