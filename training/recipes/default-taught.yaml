# The last stage of `default`: it adds model-labelled scans of many more streets.
base: default-settle
init: runs/default-settle/model.safetensors
seed: 4
data:
  batch_size: 4
  crop: [160, 320]
  mixture:
    streets: 0.2
    kitti_depth: 0.2
    kitti_taught: 0.4
    kitti_object: 0.03
    kitti_stereo: 0.05
    folders: {kitti_0009: 0, lyft: 0.07, pandaset: 0.04}
    fat_share: 0.3
loss: {relative_rmse: 3}
optimiser: {lr: 6e-4, ema: 0.997}
schedule: {steps: 3000}
