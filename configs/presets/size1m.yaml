# Source: the size of this name in danijar/dreamerv3.
dreamer:
  recurrent_size: 512
  hidden_width: 64
  latent_classes: 4
  image_channels: 4
