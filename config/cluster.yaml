# Two machines with eight GPUs each. `rankwise plan config/cluster.yaml` shows the layout.
ray_exp_name: example
ENV:
  TOKENIZERS_PARALLELISM: false   # for every worker
device_groups:
  nproc_per_node: 8
  train_group:
    device: GPU
    ranks: 16
    workers: [trainer]
    mesh: {dp: 2, tp: 8}          # the last axis varies fastest, so `tp` stays within a machine
    visibility: group             # each rank sees its group's GPUs on its node, as under torchrun
    max_restarts: 2
  sample_group:
    device: GPU
    ranks: 4
    devices_per_rank: 4
    colocate_with: train_group    # the same GPUs, in other processes
    workers: [sampler]
  reward_group:
    device: CPU
    ranks: 4
    cpus_per_rank: 2
    memory_per_rank: 4GiB
    strategy: spread
    workers: [reward]
rankwise:
  liveness_timeout: 30s
  shutdown_grace: 20s             # time for `Drop` to write a checkpoint
  placement_timeout: 10min
