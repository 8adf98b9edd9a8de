# Control from camera images.
# Source: DrQ-v2 (Yarats, Fergus, Lazaric and Pinto 2022).
frame_stack: 3
random_shift: 4
n_step: 3
