# For the `best_of_n` example, in ms-swift's form. Keys outside `device_groups` would belong to the application.
ray_exp_name: best_of_n

device_groups:
  sample_group:
    device: CPU
    ranks: 2
    workers:
      - sampler
  rm_group:
    device: CPU
    ranks: 1
    workers:      # two roles, in the same process and the same object
      - prm
      - orm
