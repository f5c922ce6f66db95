"""The rules for depth and confidence, masking and upsampling, for any model."""
