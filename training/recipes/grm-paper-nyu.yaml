# The GRM paper on NYUv2:  depth-completion train grm-paper-nyu data.root=NYU
base: grm-paper
data:
  kind: nyu
  crop: [228, 304]
  points: 500
  augment: {zoom: 1.5, rotation_deg: 5}
