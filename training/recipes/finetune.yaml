# Fine-tune shipped weights on the output of `label`:  depth-completion train finetune data.root=DIR
init: default
data:
  kind: mixture
  batch_size: 4
  crop: [160, 256]
  mixture:
    {streets: 0.4, folders: {.: 0.8}, max_frames: 150, thinned_share: 0.15, paste_share: 0.1, dark_share: 0.05,
     dense_share: 0.03, blind_share: 0.03, see_through_share: 0.6, fat_share: 0.7, reuse: 20, pool_renders: 64}
loss: {relative_rmse: 1, relative_mae: 2.5, log_l1: 1.5, log_gradient: 0.5, laplace: 0.02, sky: 0.001}
optimiser: {name: muon, lr: 4e-4, clip: 1, ema: 0.99, encoder_rate: 0.1, freeze_norm: true}
schedule: {steps: 1000, warmup: 0.05}
validation: {frames: 50, holdout: 0.2, gap: 0.1}
