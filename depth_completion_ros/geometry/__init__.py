"""Camera models, transforms, motion and projection: arrays in, arrays out."""
