version: 1
address: aliquot-head:7379
provider:
  type: kubernetes
  image: trainer:3
  command: [python, -m, aliquot]
  namespace: research
  context: lab
  token_secret: token
node_types:
  gpu2:
    resources: {CPU: 4, GPU: 2}
    max_workers: 4
    pod:
      metadata: {labels: {team: vision}}
      spec: {nodeSelector: {pool: gpu}}
