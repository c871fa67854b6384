global:
  scrape_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: kvexport
    static_configs: [{ targets: ["server:8000"] }]
    # A server with API keys needs one here:
    # authorization: { credentials_file: /etc/prometheus/api-key }
