# With a GPU:    docker compose up
# Without:       docker compose --profile cpu up
# Another model: SDTRITON_EXPORT_FLAGS="--model demo" docker compose up
# A dashboard:   docker compose --profile gpu --profile monitoring up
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
  # The image's own, and then what restarts a server that has been ready, however often it dies.
  entrypoint: [/opt/nvidia/nvidia_entrypoint.sh, python, -m, sdtriton.supervisor.container]
  # Every address inside the container; `ports` says who can reach it.
  command: [ops, serve, --host, 0.0.0.0, --no-auth, --triton-host, 0.0.0.0]
  environment:
    # Required of callers, if it is set.
    SDTRITON_API_KEY:
    # Without these, jobs and keys are kept in the `models` volume.
    SDTRITON_DATABASE:
    SDTRITON_STORAGE:
    AWS_ACCESS_KEY_ID:
    AWS_SECRET_ACCESS_KEY:
    AWS_SESSION_TOKEN:
    AWS_REGION:
    AWS_ENDPOINT_URL:
    # For traces.
    OTEL_EXPORTER_OTLP_ENDPOINT:
    OTEL_EXPORTER_OTLP_HEADERS:
    OTEL_EXPORTER_OTLP_PROTOCOL:
    OTEL_RESOURCE_ATTRIBUTES:
    OTEL_SERVICE_NAME:
    OTEL_TRACES_SAMPLER:
    OTEL_TRACES_SAMPLER_ARG:
  ports:
    - 127.0.0.1:${SDTRITON_API_PORT:-8080}:8080
    - 127.0.0.1:${SDTRITON_HTTP_PORT:-8000}:8000
    - 127.0.0.1:${SDTRITON_GRPC_PORT:-8001}:8001
    - 127.0.0.1:${SDTRITON_METRICS_PORT:-8002}:8002
  # What Prometheus calls it, in either profile.
  networks:
    default:
      aliases: [sdtriton]
  shm_size: 2gb
  # The log has a line for each request, and Docker's default would keep them all.
  logging:
    driver: local
  # So that one that can never start stops, with its reason at the end of its log.
  restart: on-failure:3
  # The server answers what it has accepted first: --max-wait, and ten minutes for a request of several pictures.
  stop_grace_period: 11m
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

  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [monitoring]
    restart: unless-stopped
    ports:
      - 127.0.0.1:${SDTRITON_PROMETHEUS_PORT:-9090}:9090
    volumes:
      - ./ops/deploy/monitoring:/etc/prometheus:ro
      - metrics:/prometheus
  grafana:
    image: grafana/grafana:12.1.0
    profiles: [monitoring]
    restart: unless-stopped
    ports:
      - 127.0.0.1:${SDTRITON_GRAFANA_PORT:-3000}:3000
    # Anyone on this machine may look, and there is no account to change anything with.
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/sdtriton/dashboard.json
    volumes:
      - ./ops/deploy/monitoring/dashboard.json:/etc/sdtriton/dashboard.json:ro
      - ./ops/deploy/monitoring/grafana-datasource.yml:/etc/grafana/provisioning/datasources/sdtriton.yml:ro

volumes:
  models:
  cache:
  metrics:
