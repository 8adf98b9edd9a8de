# Source: the size of this name in danijar/dreamerv3.
dreamer:
  recurrent_size: 4096
  hidden_width: 512
  latent_classes: 32
  image_channels: 32
