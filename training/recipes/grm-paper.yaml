# The GRM paper on KITTI:  depth-completion train grm-paper data.root=KITTI data.raw=KITTI_RAW
# The crop, the augmentation and mixed precision are our choices; the paper names none.
model:
  preset: grm-paper
data:
  kind: kitti
  batch_size: 8
  crop: [256, 1216]
loss:
  mse: 1
optimiser:
  name: adam
  lr: 1e-3
  betas: [0.9, 0.999]
  weight_decay: 1e-6
schedule:
  epochs: 45
  decay: step
  decay_epochs: 10
  decay_factor: 0.5
validation:
  frames: 1000
  times: 45
