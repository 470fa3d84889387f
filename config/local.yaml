# Two groups of CPU ranks, which start on any machine. `quickstart` runs on this.
device_groups:
  sample_group:
    device: CPU
    ranks: 3
    workers: [sampler]
  reward_group:
    device: CPU
    ranks: 2
    workers: [reward]
