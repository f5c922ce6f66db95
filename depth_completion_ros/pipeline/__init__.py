"""Messages to frames: synchronization, motion, extrinsics, input checks, alignment and diagnostics."""
