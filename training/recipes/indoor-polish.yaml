# The last stage of `indoor`: whole frames, frozen batch norm and more weight on large errors.
base: indoor-cpu
init: runs/indoor-cpu/model.safetensors
encoder: ""
seed: 1
data:
  batch_size: 3
  crop: [228, 304]
loss: {relative_rmse: 8}
optimiser: {lr: 5e-4, freeze_norm: true}
schedule: {steps: 3000}
