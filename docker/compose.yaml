# Airflow with Celery workers on one machine. In this folder: ./make-env && docker compose up --build

x-airflow: &airflow
  build:
    context: ..
    dockerfile: docker/Dockerfile
  environment: &environment
    AIRFLOW__API__SECRET_KEY: ${API_SECRET_KEY:?run ./make-env first}
    AIRFLOW__API_AUTH__JWT_SECRET: ${JWT_SECRET:?run ./make-env first}
    AIRFLOW__BATCH__RANGES: ${RANGES:-0}
    AIRFLOW__BATCH__WORK_STORE: /opt/airflow/batch
    AIRFLOW__CELERY__BROKER_URL: redis://:${REDIS_PASSWORD:?run ./make-env first}@redis:6379/0
    AIRFLOW__CELERY__WORKER_CONCURRENCY: "4"
    AIRFLOW__CORE__AUTH_MANAGER: airflow.providers.fab.auth_manager.fab_auth_manager.FabAuthManager
    AIRFLOW__CORE__EXECUTION_API_SERVER_URL: http://api-server:8080/execution/
    AIRFLOW__CORE__EXECUTOR: CeleryExecutor
    AIRFLOW__CORE__FERNET_KEY: ${FERNET_KEY:?run ./make-env first}
    AIRFLOW__DATABASE__SQL_ALCHEMY_CONN: postgresql+psycopg2://airflow:${POSTGRES_PASSWORD:?run ./make-env first}@postgres/airflow
    # A task that ends does not wake the scheduler, so each task of a chain waits this long. The default is a second.
    AIRFLOW__SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME: "0.2"
    # A lost worker's ranges go on elsewhere after one minute, not five.
    AIRFLOW__SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT: "60"
  # Every service runs as the image's own user, since only its owner can read the work store.
  volumes:
    - ../dags:/opt/airflow/dags:ro
    - work-store:/opt/airflow/batch
    - logs:/opt/airflow/logs
  depends_on:
    setup:
      condition: service_completed_successfully
  restart: unless-stopped

services:
  postgres:
    image: postgres:16
    environment:
      POSTGRES_USER: airflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run ./make-env first}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, as the server that sets up a new database answers on the socket and then stops.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=airflow]
      interval: 5s
      retries: 24
    restart: unless-stopped

  redis:
    image: redis:7.2-bookworm
    command: [redis-server, --requirepass, "${REDIS_PASSWORD:?run ./make-env first}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run ./make-env first}
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 5s
      retries: 24
    restart: unless-stopped

  setup:
    <<: *airflow
    # The image's entry point migrates and adds the user, but hides a failed migration. This command does not.
    command: db migrate
    environment:
      <<: *environment
      _AIRFLOW_DB_MIGRATE: "true"
      _AIRFLOW_WWW_USER_CREATE: "true"
      _AIRFLOW_WWW_USER_USERNAME: admin
      _AIRFLOW_WWW_USER_PASSWORD: ${ADMIN_PASSWORD:?run ./make-env first}
    depends_on:
      postgres:
        condition: service_healthy
      redis:
        condition: service_healthy
    restart: "no"

  api-server:
    <<: *airflow
    command: api-server
    ports:
      - 127.0.0.1:${PORT:-8080}:8080
    healthcheck:
      test: [CMD, curl, --fail, "http://127.0.0.1:8080/api/v2/monitor/health"]
      interval: 10s
      start_period: 3m

  scheduler:
    <<: *airflow
    command: scheduler

  dag-processor:
    <<: *airflow
    command: dag-processor

  worker:
    <<: *airflow
    command: celery worker
    environment:
      <<: *environment
      # A stop signal goes to Celery alone, which then lets its tasks finish.
      DUMB_INIT_SETSID: "0"
    depends_on:
      api-server:
        condition: service_healthy
    deploy:
      replicas: 2

volumes:
  database:
  logs:
  work-store:
