address: 127.0.0.1:7379
provider: {type: local, gpus: [1, "2"]}
node_types:
  one:
    resources: {CPU: 2, GPU: 1}
    max_workers: 2
