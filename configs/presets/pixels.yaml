# Control from camera images, after DrQ-v2.
frame_stack: 3
random_shift: 4
n_step: 3
