# Distills a pretrained model into the image encoder. Set data.root to a directory of photographs.
task: encoder
teacher: mobilenetv3_large_100.ra_in1k
model: {preset: slim}
data:
  batch_size: 8
  crop: [128, 192]
  augment: {colour: 0.4}
loss: {stride_2: 0.5, stride_4: 1, stride_8: 1.5, stride_16: 2}
optimiser: {name: muon, lr: 4e-3, weight_decay: 0.03, clip: 1}
schedule: {steps: 12000, warmup: 0.02}
validation: {frames: 0}
