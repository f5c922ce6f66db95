"""Training and evaluation: datasets, the simulator, losses, metrics, the trainer and its recipes."""

import os

# Disables telemetry for the teacher's download. huggingface_hub reads this variable at import.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
