# Source: the size of this name in danijar/dreamerv3.
dreamer:
  recurrent_size: 3072
  hidden_width: 384
  latent_classes: 24
  image_channels: 24
