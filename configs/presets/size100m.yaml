# Source: the size of this name in danijar/dreamerv3.
dreamer:
  recurrent_size: 6144
  hidden_width: 768
  latent_classes: 48
  image_channels: 48
