global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: sdtriton
    static_configs:
      - targets: ["sdtriton:8002"]
