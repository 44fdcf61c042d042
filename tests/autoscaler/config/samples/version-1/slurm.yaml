version: 1
address: login1:7379
idle_timeout_s: 90
start_timeout_s: 3600
provider:
  type: slurm
  command: [aliquot]
  setup: [module load cuda]
  sbatch: [--account=vision, --time=8:00:00]
node_types:
  a100:
    resources: {CPU: 32, GPU: 4, memory: 200GiB, object_store_memory: 1e9, licence: 0.5}
    cost: 2.5
    min_workers: 1
    max_workers: 8
    labels: {zone: east}
    sbatch: [--partition=gpu]
