# The `default` weights on one large GPU, after the recipe `encoder`. docs/models.md says what data.root holds.
base: synthetic
encoder: runs/encoder/model.safetensors
licence: >-
  No commercial use: trained on KITTI (CC BY-NC-SA 3.0), Lyft Level 5 (CC BY-NC-SA 4.0) and PandaSet (CC BY 4.0
  with its terms of use), and on the photographs of CamVid and NYU Depth V2 (their own terms)
data:
  mixture:
    streets: 0.3
    rooms: 0.01
    kitti_depth: 0.33
    kitti_object: 0.08
    kitti_stereo: 0.07
    folders: {kitti_0009: 0.06, lyft: 0.1, pandaset: 0.05}
    thinned_share: 0.3
    see_through_share: 0.6
    paste_share: 0.2
    dark_share: 0.05
    dense_share: 0.03
loss: {relative_rmse: 2, relative_mae: 2.5, laplace: 0.03}
optimiser: {encoder_rate: 0.1}
