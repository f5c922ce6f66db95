# `indoor` at a size that suits one CPU core, from the result of `synthetic-polish`. `indoor-polish` follows.
base: indoor
init: runs/synthetic-polish/model.safetensors
data:
  batch_size: 4
  crop: [192, 256]
  mixture: {reuse: 16, pool_renders: 64}
optimiser: {lr: 2e-3}
schedule: {steps: 11000, seconds: 0}
