# Continues from `default-cpu`, with wider crops, frozen batch norm and a loss on thin objects.
base: default-cpu
init: runs/default-cpu/model.safetensors
encoder: ""
seed: 2
data:
  batch_size: 4
  crop: [160, 352]
  mixture: {fat_share: 0.5, reuse: 16}
loss: {thin: 0.1}
optimiser: {lr: 6e-4, encoder_rate: 0.2, freeze_norm: true}
schedule: {steps: 7500, floor: 0}
