"""The networks: pre-fill, U-Net branches, guidance modules, presets and checkpoints."""
