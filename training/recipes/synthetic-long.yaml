# The last stage of `synthetic`: more steps, more thinned scans and more weight on large errors.
base: synthetic-polish
init: runs/synthetic-polish/model.safetensors
seed: 2
data:
  batch_size: 4
  crop: [160, 320]
  mixture: {thinned_share: 0.4}
loss: {relative_rmse: 2, laplace: 0.04}
optimiser: {lr: 1e-3, ema: 0.998}
schedule: {steps: 6000}
