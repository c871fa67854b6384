# docker compose up                    Redis, an export of the example, and the server on 127.0.0.1:8000
# docker compose --profile cluster up  also the same on a Redis Cluster, served on 127.0.0.1:8001
# docker compose --profile kafka up    also Kafka on 127.0.0.1:9092, whose topic `updates` feeds the model `ranker`
# docker compose --profile alerts up   also Prometheus on 127.0.0.1:9090, with the rules in examples/monitoring
name: kvexport

x-redis: &redis
  image: redis:8
  restart: unless-stopped
  healthcheck:
    test: [CMD, redis-cli, -e, ping]
    interval: 2s
    timeout: 2s
    start_period: 5m # A large data set takes a while to load.

x-export: &export
  build: .
  command: [export, /examples/recommender.npz, --keep, "3"]
  volumes: ["./examples:/examples:ro"]

x-server: &server
  build: .
  # Its port is published on loopback only, so keys are optional. Take --no-auth out if you publish it any further.
  command: [serve, --host, 0.0.0.0, --port, "8000", --no-auth, --allowed-hosts, "server,cluster-server"]
  restart: unless-stopped
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:8000/readyz')"]
    interval: 5s
    timeout: 10s
    start_period: 30s

x-cluster-node: &cluster-node
  <<: *redis
  profiles: [cluster]
  command: >-
    redis-server --maxmemory-policy noeviction --appendonly yes --protected-mode no
    --cluster-enabled yes --repl-diskless-sync-delay 0

services:
  redis:
    <<: *redis
    command: redis-server --maxmemory-policy noeviction --appendonly yes --protected-mode no
    volumes: ["redis:/data"]
    ports: ["127.0.0.1:${REDIS_PORT:-6379}:6379"] # For `kvexport export SOURCE --store redis://127.0.0.1`.

  export:
    <<: *export
    environment: { KVEXPORT_STORE: "redis://redis:6379" }
    depends_on: { redis: { condition: service_healthy } }

  server:
    <<: *server
    environment:
      KVEXPORT_STORE: redis://redis:6379
      KVEXPORT_API_KEYS: # Passed on from the shell, if it is set there.
    ports: ["127.0.0.1:${PORT:-8000}:8000"]
    depends_on: { export: { condition: service_completed_successfully } }

  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [alerts]
    restart: unless-stopped
    volumes: ["./examples/monitoring:/etc/prometheus:ro"]
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]

  # Three primaries and three replicas. Their addresses are fixed, since they remember each other by them.
  node-1:
    <<: *cluster-node
    volumes: ["node-1:/data"]
    networks: { cluster: { ipv4_address: 172.29.87.11 } }
  node-2:
    <<: *cluster-node
    volumes: ["node-2:/data"]
    networks: { cluster: { ipv4_address: 172.29.87.12 } }
  node-3:
    <<: *cluster-node
    volumes: ["node-3:/data"]
    networks: { cluster: { ipv4_address: 172.29.87.13 } }
  node-4:
    <<: *cluster-node
    volumes: ["node-4:/data"]
    networks: { cluster: { ipv4_address: 172.29.87.14 } }
  node-5:
    <<: *cluster-node
    volumes: ["node-5:/data"]
    networks: { cluster: { ipv4_address: 172.29.87.15 } }
  node-6:
    <<: *cluster-node
    volumes: ["node-6:/data"]
    networks: { cluster: { ipv4_address: 172.29.87.16 } }

  cluster-create:
    image: redis:8
    profiles: [cluster]
    networks: [cluster]
    command:
      - sh
      - -ec
      - |
        nodes="node-1:6379 node-2:6379 node-3:6379 node-4:6379 node-5:6379 node-6:6379"
        reports() { redis-cli -u "redis://$$1" cluster info | grep -q "$$2"; }
        reports node-1:6379 cluster_slots_assigned:16384 ||
          redis-cli --cluster create $$nodes --cluster-replicas 1 --cluster-yes
        for node in $$nodes; do
          until reports "$$node" cluster_state:ok; do sleep 0.2; done
        done
    depends_on:
      node-1: { condition: service_healthy }
      node-2: { condition: service_healthy }
      node-3: { condition: service_healthy }
      node-4: { condition: service_healthy }
      node-5: { condition: service_healthy }
      node-6: { condition: service_healthy }

  cluster-export:
    <<: *export
    profiles: [cluster]
    networks: [cluster]
    environment: { KVEXPORT_STORE: "redis://node-1:6379" }
    depends_on: { cluster-create: { condition: service_completed_successfully } }

  cluster-server:
    <<: *server
    profiles: [cluster]
    networks: [cluster]
    environment:
      KVEXPORT_STORE: redis://node-1:6379
      KVEXPORT_API_KEYS:
    ports: ["127.0.0.1:${CLUSTER_PORT:-8001}:8000"]
    depends_on: { cluster-export: { condition: service_completed_successfully } }

  kafka:
    image: apache/kafka:4.0.0
    profiles: [kafka]
    restart: unless-stopped
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      # A broker tells each client which address to use, and that differs between containers and the host.
      KAFKA_LISTENERS: INSIDE://:19092,HOST://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,HOST://127.0.0.1:${KAFKA_PORT:-9092}
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: "1"
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    volumes: ["kafka:/var/lib/kafka/data"] # The offsets in Redis hold only for as long as the topic does.
    ports: ["127.0.0.1:${KAFKA_PORT:-9092}:9092"]
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]
      interval: 15s
      timeout: 15s
      start_period: 2m

  topic-create:
    image: apache/kafka:4.0.0
    profiles: [kafka]
    command: /opt/kafka/bin/kafka-topics.sh --bootstrap-server kafka:19092 --create --if-not-exists --topic updates
    depends_on: { kafka: { condition: service_healthy } }

  ranker-export:
    <<: *export
    profiles: [kafka]
    command: [export, /examples/recommender.npz, --model, ranker, --run, example, --step, "0", --keep-full, "2"]
    environment: { KVEXPORT_STORE: "redis://redis:6379" }
    depends_on: { redis: { condition: service_healthy } }

  follower:
    build: { context: ., args: { EXTRAS: kafka } }
    profiles: [kafka]
    command: [follow, "kafka://kafka:19092/updates", --model, ranker, --keep-for, 1h]
    restart: unless-stopped
    environment: { KVEXPORT_STORE: "redis://redis:6379" }
    depends_on:
      topic-create: { condition: service_completed_successfully }
      ranker-export: { condition: service_completed_successfully }

networks:
  cluster:
    ipam:
      config: [{ subnet: 172.29.87.0/24, ip_range: 172.29.87.128/25 }]

volumes:
  redis:
  kafka:
  node-1:
  node-2:
  node-3:
  node-4:
  node-5:
  node-6:
