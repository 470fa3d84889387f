# For `cargo run --release --bin train -- --config config/train-gpu.yaml`: gradients on two GPUs, summed by NCCL.
device_groups:
  train_group:
    device: GPU
    ranks: 2
    workers: [trainer]
    max_restarts: 3
rankwise:
  preemption_grace: 20s
