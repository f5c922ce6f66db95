"""Camera models from CameraInfo and calibration files, and extrinsics from edge alignment."""
