# `indoor` on one large GPU, after `indoor-encoder`. docs/models.md describes the contents of data.root.
base: synthetic
init: synthetic
encoder: runs/indoor-encoder/model.safetensors
licence: trained on NYU Depth V2 (its own terms)
data:
  crop: [228, 304]
  mixture:
    streets: 0
    rooms: 0.15
    depth_camera_folders: {nyu_labelled: 0.75, nyu_video: 0.1}
    room_lidar_share: 0.1
    dark_share: 0
    dense_share: 0.02
    blind_share: 0.02
loss: {relative_rmse: 4}
optimiser: {encoder_rate: 0.2}
