# DGDF-A on KITTI:  depth-completion train dgdf-a data.root=KITTI data.raw=KITTI_RAW
# The optimizer, the schedule, the crop and the augmentation are our choices.
model:
  preset: dgdf-a
data:
  kind: kitti
  batch_size: 8
  crop: [256, 1216]
loss:
  l1: 1
  mse: 1
optimiser:
  name: adam
  lr: 1e-3
  weight_decay: 1e-6
schedule:
  epochs: 30
  decay: step
  decay_epochs: 5
  decay_factor: 0.5
validation:
  frames: 1000
  times: 30
