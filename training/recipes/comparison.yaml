# One small backbone for every guidance module. `python -m depth_completion_ros.training.compare` runs them all.
model:
  preset: default
  batch_norm: false
  widths: [16, 16, 32, 32, 32]
  encoder_blocks: [0, 1, 1, 1, 1]
  decoder_blocks: [1, 0, 0, 0, 0]
  guide_widths: [16, 16, 16, 16, 16]
  guide_encoder_blocks: [0, 0, 0, 0, 0]
  guide_decoder_blocks: [0, 0, 0, 0, 0]
  largest_kernel: [7, 7, 7, 7, 7]
  filtered_channels: [32, 32, 32, 32, 32]
data:
  kind: kitti
  batch_size: 4
  crop: [64, 128]
  workers: 0
loss:
  relative_rmse: 1
  relative_mae: 2
optimiser:
  name: muon
  lr: 3e-3
  clip: 1
schedule:
  steps: 300
  warmup: 0.05
speed:
  autotune: false
  graph: true
log:
  tensorboard: false
