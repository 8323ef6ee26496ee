# What compose.yaml and fleet.yaml extend.
services:
  confined:
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  crawlgate:
    extends: confined
    build: ../..

  gate:
    extends: crawlgate
    restart: unless-stopped
    # A stop drains for up to 20 s.
    stop_grace_period: 30s
    environment:
      CRAWLGATE_CONFIG: /etc/crawlgate/gate.toml
      ADMIN_TOKEN: ${ADMIN_TOKEN:?set it in .env}
      CRAWLER_PASSWORD: ${CRAWLER_PASSWORD:?set it in .env}
    volumes:
      # The folder, as a mount of the file would miss an editor replacing it.
      - ./settings:/etc/crawlgate:ro
