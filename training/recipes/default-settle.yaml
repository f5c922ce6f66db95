# Continues from `default-polish`, with more weight on large errors and no dilation of the foreground.
base: default-polish
init: runs/default-polish/model.safetensors
seed: 3
data:
  batch_size: 3
  crop: [192, 384]
  mixture: {fat_share: 0, paste_share: 0.1, dark_share: 0.03}
loss: {thin: 0, relative_rmse: 4, laplace: 0.05}
optimiser: {lr: 2e-4}
schedule: {steps: 1500}
