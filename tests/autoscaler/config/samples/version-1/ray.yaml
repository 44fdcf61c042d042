version: 1
address: ray-head:7379
provider: {type: ray, address: "ray-head:6379", command: [aliquot]}
node_types:
  pair:
    resources: {CPU: 4, GPU: 2}
    max_workers: 4
    actor: {accelerator_type: A100}
