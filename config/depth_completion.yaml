# The node's parameters. Each commented value is the default; docs/node.md has the ranges.
# Copy this file, and launch with params_file:=/path/to/the/copy.
# A launch argument of the same name, such as output_scale:=0.5, overrides this file.
/**:
  ros__parameters:
    # A shipped model's name, classical (no network), or a checkpoint's path.
    model: default
    # auto uses the GPU if there is one. cuda makes a missing GPU an error.
    device: auto
    # false leaves configuring and activating to a lifecycle manager.
    autostart: true

    # --- Masking. Stricter values give fewer, more reliable pixels; the others are NaN.
    # 0.15 gives the strict mask: returns and certain estimates only.
    # min_confidence: 0.05
    # support_radius: 8.0

    # --- Outputs of a large camera can be smaller than its images. The CameraInfo is scaled to match.
    # output_scale: 1.0
    # The network's resolution, as a fraction of the output's. 0 derives it from the spacing of the returns.
    # working_scale: 0.0

    # --- The planner's cloud, in meters.
    # planner_voxel: 0.1
    # planner_range: 30.0

    # --- Inputs. With several cameras, a setting from Synchronization on can be given for one, as in
    # `rear.clock_offset`. One image topic for each camera, and its CameraInfo if that is in another namespace:
    # image_topics: [image]
    # camera_info_topics: ""
    # One cloud topic for each LiDAR:
    # points_topics: [points]
    # auto matches each publisher. reliable and best_effort are fixed.
    # qos: auto

    # --- Synchronization: nearest, or message_filters' approximate or exact. Times are in seconds.
    # sync: nearest
    # max_time_difference: 0.06
    # Added to an image's stamp to give its exposure time on the LiDAR's clock:
    # clock_offset: 0.0
    # Stamps that differ by more than this on arrival count as two clocks:
    # max_clock_difference: 0.8
    # camera gives depth for every image, from a sweep up to this old:
    # frame_rate: lidar
    # max_sweep_age: 0.25
    # Sectors of a sweep are joined, and a LiDAR such as Livox's may accumulate its last few scans:
    # join_sweeps: true
    # gather_scans: 1
    # Use earlier scans for depth above and below the newest one. Needs odometry, a twist or TF from odom:
    # local_map: false

    # --- Geometry. "x y z qx qy qz qw" of each LiDAR in the camera's optical frame, or a 4x4 matrix.
    # Empty means the pose in camera_info_file, or else TF.
    # For a LiDAR 20 cm above the camera, both facing forward: "0 -0.2 0 0.5 -0.5 0.5 0.5".
    # extrinsics: ""
    # The optical frame, if the driver stamps its images with another:
    # camera_frame: ""
    # Move each point to the exposure time, with motion from odometry, a twist, TF or an IMU:
    # deskew: true
    # For clouds that are already deskewed: stamp, start, middle or end. none for raw clouds:
    # deskewed_to: auto
    # A rolling shutter's seconds from the first row to the last:
    # readout_time: 0.0
    # m, cm or mm. auto assumes meters, and rejects a cloud that is too large for that:
    # cloud_unit: auto
    # Check that depth edges lie on image edges, correct up to 3 degrees and 0.5 s, and stop on a mismatch:
    # check_alignment: true
    # correct_alignment: true
    # stop_if_misaligned: true

    # --- Calibration. The log reports how it was read; these override each choice.
    # A file of camera_calibration, OpenCV, Kalibr, Autoware or KITTI, in place of the camera_info topic:
    # camera_info_file: ""
    # raw or rectified:
    # image_kind: auto
    # plumb_bob, rational_polynomial or equidistant:
    # distortion_model: auto
    # raw or rectified, for whether the optical frame's axes already include R:
    # frame_axes: auto
    # apply or ignore, for the fourth column of P:
    # baseline: auto
    # resized or cropped, to accept images of another size than the calibration's:
    # calibration_size: strict
