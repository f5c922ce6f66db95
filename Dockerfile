# The node on ROS 2 Lyrical, with CUDA. PyPI's torch brings the CUDA libraries, and the NVIDIA Container
# Toolkit mounts the host's driver. docs/install.md has the commands.
FROM ros:lyrical-ros-base

SHELL ["/bin/bash", "-o", "pipefail", "-c"]
WORKDIR /ros2_ws

# Triton compiles a launcher at run time, so it needs the C compiler and Python's headers.
COPY package.xml src/depth_completion_ros/
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc python3-dev python3-venv \
    && rosdep update --rosdistro "$ROS_DISTRO" \
    && rosdep install --yes --from-paths src --ignore-src --dependency-types exec \
    && rm -rf /var/lib/apt/lists/*

# OpenCV 5 renumbers the array types, which breaks the distribution's cv_bridge.
ENV VIRTUAL_ENV=/opt/depth_venv
COPY . src/depth_completion_ros
RUN python3 -m venv --system-site-packages "$VIRTUAL_ENV" \
    && "$VIRTUAL_ENV/bin/pip" install --no-cache-dir ./src/depth_completion_ros "opencv-python-headless<5" \
    && source "/opt/ros/$ROS_DISTRO/setup.bash" \
    && colcon build --packages-select depth_completion_ros
ENV PATH="$VIRTUAL_ENV/bin:$PATH" NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility

# A few frames on the CPU fill Numba's cache, so that a container does not compile at each start.
RUN source install/setup.bash && depth-completion bench run --device cpu --case 640x480:30000

ENTRYPOINT ["/bin/bash", "-c", "source /ros2_ws/install/setup.bash && exec \"$@\"", "--"]
CMD ["ros2", "launch", "depth_completion_ros", "depth_completion.launch.py", "device:=cuda"]
