rule_files: [alerts.yaml]

scrape_configs:
  # The alerts look for this name.
  - job_name: crawlgate
    scrape_interval: 15s
    authorization:
      credentials_file: admin-token
    static_configs:
      - targets: ["127.0.0.1:3129"]
