# Source: the size of this name in danijar/dreamerv3.
dreamer:
  recurrent_size: 2048
  hidden_width: 256
  latent_classes: 16
  image_channels: 16
