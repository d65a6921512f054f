# The whole system on one machine. See docs/operations/deployment.md.
# Kafka and Redis have no authentication here, so every port is published on loopback only.
name: sidstream

x-sidstream: &sidstream
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    args: {EXTRAS: "[serve]"}
  # Commands on the host use the storage folder too, so its files must be yours.
  user: ${STORAGE_OWNER:?set it to your uid:gid in deploy/.env}
  environment: &environment
    SIDSTREAM_INDEX__DIMENSION: ${DIMENSION:?set it to the length of your vectors in deploy/.env}
    SIDSTREAM_KAFKA__BOOTSTRAP_SERVERS: kafka:19092
    SIDSTREAM_REDIS__URL: redis://redis:6379/0
    SIDSTREAM_STORAGE__URL: /var/lib/sidstream
  volumes:
    - ./storage:/var/lib/sidstream
    - /tmp
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  init: true
  restart: unless-stopped
  stop_grace_period: 60s
  depends_on:
    kafka: {condition: service_healthy}
    redis: {condition: service_healthy}

services:
  kafka:
    image: apache/kafka:4.2.1
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      # A client goes on to the address that its listener advertises, so the host needs one of its own.
      KAFKA_LISTENERS: CONTAINERS://:19092,HOST://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: CONTAINERS://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: CONTAINERS:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: CONTAINERS
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]
      interval: 30s
      timeout: 20s
      start_period: 90s

  redis:
    image: redis:7.4-alpine
    command: [redis-server, --appendonly, "yes", --maxmemory-policy, noeviction]
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["redis:/data"]
    restart: unless-stopped
    healthcheck:
      # While it loads its data, Redis answers with an error.
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 5s
      start_period: 120s

  writer:
    <<: *sidstream
    command: [run]
    ports: ["127.0.0.1:9464:9464"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9464/readyz')"]
      interval: 10s
      timeout: 10s
      start_period: 300s

  compactor:
    <<: *sidstream
    command: [compact]
    ports: ["127.0.0.1:9465:9465"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9465/readyz')"]
      interval: 10s
      timeout: 10s
      start_period: 60s

  # Start it with `--profile serve`, after setting SERVER_TOKEN in deploy/.env. See docs/serving.md.
  server:
    <<: *sidstream
    profiles: [serve]
    command: serve --version ${SERVER_VERSION:-1} ${SERVER_OPTIONS:-}
    environment:
      <<: *environment
      SIDSTREAM_SERVER__HOST: 0.0.0.0
      SIDSTREAM_SERVER__TOKEN: ${SERVER_TOKEN:-}
    ports: ["127.0.0.1:8470:8470", "127.0.0.1:9466:9466"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9466/readyz')"]
      interval: 10s
      timeout: 10s
      start_period: 300s

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.2.0
    environment:
      # There is no account, and so no password: whoever reaches the port may look, and nothing more.
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/sidstream.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
    restart: unless-stopped
    depends_on: [prometheus]

volumes:
  kafka:
  redis:
  prometheus:
