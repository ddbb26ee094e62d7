# Two NameServers, a Raft group of three and the console. `--profile second-group` adds another
# group, and `--profile kafka` a gateway for Kafka clients. See docs/compose.md.

x-daemon: &daemon
  build:
    context: .
    args:
      BASE_IMAGE: ${KEELMQ_BASE_IMAGE:-python:3.11-slim}
  # Process 1 ignores SIGTERM until it has a handler, which would hold up an early `down`.
  init: true
  restart: unless-stopped
  # Nothing answers here, so a stopped container's name fails at once and is not looked up outside.
  dns: 127.0.0.1
  healthcheck: &healthcheck
    test: [CMD, keelmq-healthcheck]
    interval: 3s
    timeout: 15s  # On a busy machine, the check is slow to start.
    start_period: 60s
  logging:
    driver: json-file
    options: {max-size: 10m, max-file: "3"}

x-namesrv: &namesrv
  <<: *daemon
  command: namesrv
  environment:
    KEELMQ_LISTEN: 0.0.0.0:9876
    KEELMQ_ALLOW_ANONYMOUS: "true"

x-broker: &broker
  <<: *daemon
  command: broker
  depends_on: [namesrv-0, namesrv-1]

x-broker-settings: &broker-settings
  KEELMQ_LISTEN: 0.0.0.0:10911
  KEELMQ_ALLOW_ANONYMOUS: "true"
  KEELMQ_NAMESRV: namesrv-0:9876,namesrv-1:9876
  KEELMQ_REPLICATION: raft
  KEELMQ_AUTO_CREATE_TOPICS: "true"
  KEELMQ_ARCHIVE: /var/lib/keelmq-archive

x-group-a: &group-a
  <<: *broker-settings
  KEELMQ_NAME: broker-a
  KEELMQ_PEERS: 0=broker-a0:10911,1=broker-a1:10911,2=broker-a2:10911

x-group-b: &group-b
  <<: *broker-settings
  KEELMQ_NAME: broker-b
  KEELMQ_PEERS: 0=broker-b0:10911,1=broker-b1:10911,2=broker-b2:10911

services:
  namesrv-0:
    <<: *namesrv
    ports: ["127.0.0.1:${KEELMQ_PORT_NS0:-9876}:9876"]

  namesrv-1:
    <<: *namesrv
    ports: ["127.0.0.1:${KEELMQ_PORT_NS1:-9877}:9876"]

  console:
    <<: *daemon
    command: console
    depends_on: [namesrv-0, namesrv-1]
    environment:
      KEELMQ_LISTEN: 0.0.0.0:9880
      KEELMQ_ALLOW_ANONYMOUS: "true"
      KEELMQ_NAMESRV: namesrv-0:9876,namesrv-1:9876
    healthcheck:
      <<: *healthcheck
      test: [CMD, keelmq-healthcheck, console]
    ports: ["127.0.0.1:${KEELMQ_PORT_CONSOLE:-9880}:9880"]

  # A Kafka client tries only one address, so the host and the containers each have a port.
  gateway:
    <<: *daemon
    profiles: [kafka]
    command: gateway
    depends_on: [namesrv-0, namesrv-1]
    environment:
      KEELMQ_LISTEN: 0.0.0.0:9092,0.0.0.0:29092
      KEELMQ_ADVERTISE: 127.0.0.1:${KEELMQ_PORT_KAFKA:-9092},gateway:29092
      KEELMQ_ALLOW_ANONYMOUS: "true"
      KEELMQ_NAMESRV: namesrv-0:9876,namesrv-1:9876
    healthcheck:
      <<: *healthcheck
      test: [CMD, keelmq-healthcheck, gateway]
    ports: ["127.0.0.1:${KEELMQ_PORT_KAFKA:-9092}:9092"]

  # A broker advertises one address for containers and one for the host. Clients try both.
  broker-a0:
    <<: *broker
    environment:
      <<: *group-a
      KEELMQ_ID: "0"
      KEELMQ_ADVERTISE: broker-a0:10911,127.0.0.1:${KEELMQ_PORT_A0:-10911}
    ports: ["127.0.0.1:${KEELMQ_PORT_A0:-10911}:10911"]
    volumes: ["broker-a0:/var/lib/keelmq", "archive:/var/lib/keelmq-archive"]

  broker-a1:
    <<: *broker
    environment:
      <<: *group-a
      KEELMQ_ID: "1"
      KEELMQ_ADVERTISE: broker-a1:10911,127.0.0.1:${KEELMQ_PORT_A1:-10912}
    ports: ["127.0.0.1:${KEELMQ_PORT_A1:-10912}:10911"]
    volumes: ["broker-a1:/var/lib/keelmq", "archive:/var/lib/keelmq-archive"]

  broker-a2:
    <<: *broker
    environment:
      <<: *group-a
      KEELMQ_ID: "2"
      KEELMQ_ADVERTISE: broker-a2:10911,127.0.0.1:${KEELMQ_PORT_A2:-10913}
    ports: ["127.0.0.1:${KEELMQ_PORT_A2:-10913}:10911"]
    volumes: ["broker-a2:/var/lib/keelmq", "archive:/var/lib/keelmq-archive"]

  broker-b0:
    <<: *broker
    profiles: [second-group]
    environment:
      <<: *group-b
      KEELMQ_ID: "0"
      KEELMQ_ADVERTISE: broker-b0:10911,127.0.0.1:${KEELMQ_PORT_B0:-10921}
    ports: ["127.0.0.1:${KEELMQ_PORT_B0:-10921}:10911"]
    volumes: ["broker-b0:/var/lib/keelmq", "archive:/var/lib/keelmq-archive"]

  broker-b1:
    <<: *broker
    profiles: [second-group]
    environment:
      <<: *group-b
      KEELMQ_ID: "1"
      KEELMQ_ADVERTISE: broker-b1:10911,127.0.0.1:${KEELMQ_PORT_B1:-10922}
    ports: ["127.0.0.1:${KEELMQ_PORT_B1:-10922}:10911"]
    volumes: ["broker-b1:/var/lib/keelmq", "archive:/var/lib/keelmq-archive"]

  broker-b2:
    <<: *broker
    profiles: [second-group]
    environment:
      <<: *group-b
      KEELMQ_ID: "2"
      KEELMQ_ADVERTISE: broker-b2:10911,127.0.0.1:${KEELMQ_PORT_B2:-10923}
    ports: ["127.0.0.1:${KEELMQ_PORT_B2:-10923}:10911"]
    volumes: ["broker-b2:/var/lib/keelmq", "archive:/var/lib/keelmq-archive"]

volumes:
  archive:
  broker-a0:
  broker-a1:
  broker-a2:
  broker-b0:
  broker-b1:
  broker-b2:
