global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [swarmctl-rules.yml]
scrape_configs:
- job_name: swarmctl
  honor_labels: true
  authorization: {credentials_file: swarmctl-token}
  file_sd_configs:
  - files: [swarmctl-targets.yml]
