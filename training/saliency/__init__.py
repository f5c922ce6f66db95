"""RGB-D salient object detection, the DGDF paper's second application of its fusion modules."""
