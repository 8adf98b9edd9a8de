# Source: the size of this name in danijar/dreamerv3.
dreamer:
  recurrent_size: 12288
  hidden_width: 1536
  latent_classes: 96
  image_channels: 96
