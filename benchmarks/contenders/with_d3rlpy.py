"""d3rlpy's own sampling and update, without the progress bar and timers of its `fit`."""

import d3rlpy
import numpy as np
from turns import ALGORITHM, BATCH_SIZE, DEVICE, LAYERS, PROPOSALS, WIDTH, logged, serve

arrays = np.load("arrays.npz")
terminated, done = arrays["next/terminated"][:, 0], arrays["next/done"][:, 0]
dataset = d3rlpy.dataset.MDPDataset(
    arrays["observation"], arrays["action"], arrays["next/reward"], terminated, timeouts=done & ~terminated
)
encoder = d3rlpy.models.VectorEncoderFactory([WIDTH] * LAYERS)
shared = {"batch_size": BATCH_SIZE, "actor_encoder_factory": encoder, "critic_encoder_factory": encoder}
if ALGORITHM == "cql":
    # Its Lagrange multiplier, which would score the proposals twice, is off, as in the other contenders.
    config = d3rlpy.algos.CQLConfig(n_action_samples=PROPOSALS, alpha_learning_rate=0, **shared)
else:
    config = d3rlpy.algos.IQLConfig(value_encoder_factory=encoder, **shared)
learner = config.create(device="cpu:0" if DEVICE == "cpu" else "cuda:0")
learner.build_with_dataset(dataset)
serve(logged(lambda: learner.update(dataset.sample_transition_batch(BATCH_SIZE))))
