# For a mesh outside Kubernetes: prometheus --config.file deploy/prometheus/prometheus.yml
global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [rules.yml]

scrape_configs:
  - job_name: headway-routers
    static_configs:
      - targets: ["127.0.0.1:8000"] # Every router.
  - job_name: headway-ranks
    http_sd_configs:
      - url: http://127.0.0.1:8000/metrics/targets # Any router lists the schedulers and workers.
        refresh_interval: 5s
