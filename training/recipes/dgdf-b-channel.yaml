# The recipe of DGDF-A, with another fusion module.
base: dgdf-a
model:
  preset: dgdf-b-channel
