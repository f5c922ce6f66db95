# The DGDF paper's RGB-D salient object detection:  depth-completion train saliency data.root=DIR
# The loss, the optimizer, the schedule and the image size are our choices.
task: saliency
model:
  backbone: resnet50
  pretrained: true
  channels: 64
  fusion: dgdf-a
data:
  kind: folder
  batch_size: 8
  crop: [352, 352]
loss:
  bce: 1
  iou: 1
optimiser:
  name: adam
  lr: 5e-5
schedule:
  epochs: 50
  warmup: 0.02
  decay: cosine
validation:
  frames: 500
  times: 10
  holdout: 0.1
