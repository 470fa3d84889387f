# One machine with four GPUs. To try it without any, set RANKWISE_DEVICES=gpu:4.
device_groups:
  nproc_per_node: 4            # GPUs used on each node
  sample_group:
    device: GPU
    ranks: list(range(0, 2))   # a list names slots
    workers: [sampler]
  reward_group:
    device: GPU
    ranks: 2                   # a count takes the slots after the previous group's
    workers: [reward]
    max_restarts: 3            # survive a lost rank three times
