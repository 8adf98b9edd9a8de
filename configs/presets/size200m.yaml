# Source: the size of this name in danijar/dreamerv3.
dreamer:
  recurrent_size: 8192
  hidden_width: 1024
  latent_classes: 64
  image_channels: 64
