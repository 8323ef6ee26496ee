# One gate. See docs/deploy.md.
name: crawlgate

services:
  gate:
    extends: { file: common.yaml, service: gate }
    ports: ["127.0.0.1:3128:3128", "127.0.0.1:3129:3129"]
    volumes: ["state:/var/lib/crawlgate"]

volumes:
  state:
