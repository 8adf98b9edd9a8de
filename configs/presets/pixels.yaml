# Control from camera images: how frames are stacked, shifted and backed up. Sizes and rates stay the algorithm's own.
# Source: DrQ-v2 (Yarats, Fergus, Lazaric and Pinto 2022).
frame_stack: 3
random_shift: 4
n_step: 3
