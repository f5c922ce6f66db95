"""Selection of the inference ROI, and construction of the network's input."""
