# The DGDF paper on NYUv2, padded to 320x256:  depth-completion train dgdf-nyu data.root=NYU
base: dgdf-a
data:
  kind: nyu
  crop: [256, 320]
  points: 500
  augment: {zoom: 1.5, rotation_deg: 5}
