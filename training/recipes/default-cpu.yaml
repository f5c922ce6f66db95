# `default` at a size that suits one CPU core, from the result of `synthetic-cpu`. Three more stages follow.
base: default
init: runs/synthetic-cpu/model.safetensors
seed: 1
data:
  batch_size: 8
  crop: [128, 224]
  mixture: {reuse: 20, pool_renders: 128}
optimiser: {lr: 2e-3}
schedule: {steps: 12000, seconds: 0, warmup: 0.01, floor: 0.3}
