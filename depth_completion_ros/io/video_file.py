"""Writing MP4 files."""

from pathlib import Path

import cv2
import numpy as np

_MAX_SIDE = 2160


class VideoFile:
    """An MP4 file at `rate_hz`, for frames of `frame_shape` (H, W, ...), scaled to at most 2160 a side."""

    def __init__(self, path: Path, rate_hz: float, frame_shape: tuple[int, ...]) -> None:
        self._path = path.absolute()
        scale = min(1.0, _MAX_SIDE / max(frame_shape))
        height, width = (max(2, int(side * scale) // 2 * 2) for side in frame_shape[:2])
        self._size = width, height
        self._frame_count = 0
        self._writer = cv2.VideoWriter(str(self._path), cv2.VideoWriter.fourcc(*"mp4v"), rate_hz, self._size)
        if not self._writer.isOpened():
            fix = "check the free disk space and that OpenCV has FFmpeg, or omit --video"
            raise OSError(None, f"cannot create the video: {fix}", str(path))

    def write_frame(self, image: np.ndarray) -> None:
        """Append an (H, W, 3) uint8 RGB `image`."""
        resized = cv2.resize(image, self._size, interpolation=cv2.INTER_AREA)
        self._frame_count += 1
        if self._writer.write(cv2.cvtColor(resized, cv2.COLOR_RGB2BGR)) is False:  # None in OpenCV 4
            raise OSError(None, "cannot write a video frame: check the free disk space", str(self._path))

    def close(self) -> None:
        """Finalize the file and read it back, as OpenCV may hide write errors. Deletes it if incomplete."""
        self._writer.release()
        if cv2.VideoCapture(str(self._path)).get(cv2.CAP_PROP_FRAME_COUNT) != self._frame_count:
            self._path.unlink(missing_ok=True)
            raise OSError(None, "cannot finalize the video: check the free disk space", str(self._path))
