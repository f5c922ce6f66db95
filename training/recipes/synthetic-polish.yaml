# Continues from `synthetic-cpu`, with wider crops, frozen batch norm and depth edges like those of real labels.
base: synthetic-cpu
init: runs/synthetic-cpu/model.safetensors
seed: 1
data:
  batch_size: 3
  crop: [192, 384]
  mixture: {fat_share: 0.7, see_through_share: 0.7, kitti_like_share: 0.65, thinned_share: 0.3, reuse: 12}
loss: {relative_rmse: 1.2}
optimiser: {lr: 4e-4, freeze_norm: true, ema: 0.995}
schedule: {steps: 1200}
