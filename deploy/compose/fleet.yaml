# Two gates that keep one pace through Valkey. See docs/deploy.md.
name: crawlgate-fleet

x-gate: &gate
  extends: { file: common.yaml, service: gate }
  environment:
    CRAWLGATE_CLUSTER_URL: redis://:${VALKEY_PASSWORD:?set it in .env}@valkey:6379
    CRAWLGATE_TLS_CA_CERT: /ca/ca.pem
    CRAWLGATE_TLS_CA_KEY: /ca/ca-key.pem
  networks:
    default: { aliases: [gate] }
    store:
  depends_on:
    ca: { condition: service_completed_successfully }
    valkey: { condition: service_healthy }

services:
  gate-1:
    <<: *gate
    hostname: gate-1
    ports: ["127.0.0.1:3128:3128", "127.0.0.1:3129:3129"]
    volumes: ["state-1:/var/lib/crawlgate", "ca:/ca:ro"]

  gate-2:
    <<: *gate
    hostname: gate-2
    ports: ["127.0.0.1:3130:3128", "127.0.0.1:3131:3129"]
    volumes: ["state-2:/var/lib/crawlgate", "ca:/ca:ro"]

  # Makes the gates' CA the first time, and leaves it alone after that.
  ca:
    extends: { file: common.yaml, service: crawlgate }
    command: [ca]
    environment:
      # The image's address, with no clients named, would be refused as an open proxy.
      CRAWLGATE_LISTEN: 127.0.0.1:3128
    network_mode: none
    healthcheck: { disable: true }
    volumes: ["ca:/var/lib/crawlgate"]

  valkey:
    extends: { file: common.yaml, service: confined }
    image: valkey/valkey:8.1
    user: valkey
    restart: unless-stopped
    command: [valkey-server, --appendonly, "yes", --maxmemory, 400mb, --maxmemory-policy, noeviction,
      --requirepass, "${VALKEY_PASSWORD:?set it in .env}"]
    environment:
      REDISCLI_AUTH: ${VALKEY_PASSWORD:?set it in .env}
    healthcheck:
      test: [CMD-SHELL, "valkey-cli ping | grep -qx PONG"]
      interval: 5s
    networks: [store]
    volumes: ["valkey:/data"]

networks:
  store: { internal: true }

volumes:
  ca:
  state-1:
  state-2:
  valkey:
