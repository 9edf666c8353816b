# The example services, a relay for each, PostgreSQL and Kafka, for local use.
#
#   docker compose up --build --wait
#   curl -X PUT localhost:8082/stock/A -d '{"available":10}'
#   curl localhost:8081/orders -d '{"sku":"A","quantity":2}'
#   docker compose run --build --rm checkout                 # five orders through a saga
#   WEBHOOK_URL=http://... docker compose up order-webhook   # posts each order's events there
#   docker compose down --volumes
#
# The dashboard is at http://localhost:9464/, with the token below.
# The passwords are public, so every port is bound to loopback.
name: pgonce

x-order-environment: &order-environment
  DATABASE_URL: postgres://orders:orders@postgres:5432/orders?sslmode=disable
  KAFKA_BROKERS: kafka:19092

x-stock-environment: &stock-environment
  DATABASE_URL: postgres://stock:stock@postgres:5432/stock?sslmode=disable
  KAFKA_BROKERS: kafka:19092

x-dashboard: &dashboard
  ADMIN_TOKEN: local-dashboard-token
  CONSUMER_METRICS_URLS: http://order-service:8080/metrics,http://stock-service:8080/metrics

# The health checks of these programs are in the Dockerfile.
x-program: &program
  restart: on-failure
  read_only: true
  cap_drop: [ALL]
  depends_on:
    postgres: {condition: service_healthy}
    kafka: {condition: service_healthy}

services:
  postgres:
    image: postgres:17
    environment:
      POSTGRES_PASSWORD: postgres
    configs:
      - source: databases
        target: /docker-entrypoint-initdb.d/databases.sql
    volumes: ["postgres:/var/lib/postgresql/data"]
    ports: ["127.0.0.1:5432:5432"]
    healthcheck:
      # Over TCP, because the server that runs the first scripts has only a socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=postgres]
      interval: 2s
      retries: 30

  kafka:
    image: apache/kafka:4.4.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,NETWORK://:19092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,NETWORK://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,NETWORK:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: NETWORK
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    volumes: ["kafka:/var/lib/kafka/data"]
    ports: ["127.0.0.1:9092:9092"]
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]
      interval: 10s
      timeout: 20s
      retries: 12

  order-service:
    <<: *program
    build: {context: ., target: order-service}
    environment: *order-environment
    ports: ["127.0.0.1:8081:8080"]

  stock-service:
    <<: *program
    build: {context: ., target: stock-service}
    environment: *stock-environment
    ports: ["127.0.0.1:8082:8080"]

  # A healthy service has migrated its database and created the topics.
  order-relay:
    <<: *program
    build: {context: ., target: relay}
    environment:
      <<: [*order-environment, *dashboard]
      CONSUMER_DATABASE_URLS: postgres://stock:stock@postgres:5432/stock?sslmode=disable
    ports: ["127.0.0.1:9464:9464"]
    depends_on:
      order-service: {condition: service_healthy}

  stock-relay:
    <<: *program
    build: {context: ., target: relay}
    environment:
      <<: [*stock-environment, *dashboard]
      CONSUMER_DATABASE_URLS: postgres://orders:orders@postgres:5432/orders?sslmode=disable
    ports: ["127.0.0.1:9465:9464"]
    depends_on:
      stock-service: {condition: service_healthy}

  # A service with a profile starts only when it is named.
  order-webhook:
    <<: *program
    profiles: [webhook]
    restart: "no"
    build: {context: ., target: relay}
    command: [forward, --consumer=order-webhook, --topic=orders]
    environment:
      <<: *order-environment
      WEBHOOK_URL: ${WEBHOOK_URL:-}
      WEBHOOK_SECRET: ${WEBHOOK_SECRET:-}
    depends_on:
      order-service: {condition: service_healthy}

  checkout:
    <<: *program
    profiles: [checkout]
    restart: "no"
    build: {context: ., target: checkout}
    environment:
      DATABASE_URL: postgres://shop:shop@postgres:5432/shop?sslmode=disable
    depends_on:
      postgres: {condition: service_healthy}

configs:
  databases:
    content: |
      CREATE ROLE orders LOGIN PASSWORD 'orders';
      CREATE DATABASE orders OWNER orders;
      CREATE ROLE stock LOGIN PASSWORD 'stock';
      CREATE DATABASE stock OWNER stock;
      CREATE ROLE shop LOGIN PASSWORD 'shop';
      CREATE DATABASE shop OWNER shop;

volumes:
  postgres:
  kafka:
