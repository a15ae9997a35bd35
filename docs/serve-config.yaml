applications:
  - name: budwood
    import_path: budwood.cluster.application:build
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      adapter_dir: /adapters
      threads: 4
    deployments:
      - name: Replica
        num_replicas: auto
        autoscaling_config:
          min_replicas: 1
          max_replicas: 8
          target_ongoing_requests: 16
