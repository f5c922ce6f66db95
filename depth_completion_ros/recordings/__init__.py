"""ROS 1 and ROS 2 bags, MCAP files, KITTI drives and file directories, read as message streams."""

from depth_completion_ros.recordings.opening import open_recording
from depth_completion_ros.recordings.recording import Recording
from depth_completion_ros.recordings.records import Record, Topic

__all__ = ["Record", "Recording", "Topic", "open_recording"]
