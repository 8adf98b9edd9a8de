"""d3rlpy's own sampling and update, without the progress bar and timers of its `fit`."""

import d3rlpy
import numpy as np
from d3rlpy import algos, models
from turns import BATCH_SIZE, CRITICS, DEVICE, KIND, LAYERS, NAME, PROPOSALS, WIDTH, logged, serve

arrays = np.load(f"{KIND}.npz")
terminated = arrays["next/terminated"][:, 0]
done = arrays["next/done"][:, 0]
observations = arrays["observation"]
observations = np.ascontiguousarray(observations.transpose(0, 3, 1, 2)) if KIND == "pixel" else observations
dataset = d3rlpy.dataset.MDPDataset(
    observations, arrays["action"], arrays["next/reward"], terminated, timeouts=done & ~terminated
)
encoder = models.VectorEncoderFactory([WIDTH] * LAYERS)
single = {"batch_size": BATCH_SIZE, "encoder_factory": encoder}
pair = {"batch_size": BATCH_SIZE, "actor_encoder_factory": encoder, "critic_encoder_factory": encoder}
# Its Lagrange multiplier, which would score the proposals twice, is off, as in the other contenders.
conservative = pair | {"n_action_samples": PROPOSALS, "alpha_learning_rate": 0}
normalised = {"critic_encoder_factory": models.VectorEncoderFactory([WIDTH] * LAYERS, use_layer_norm=True)}
pixels = {"encoder_factory": models.PixelEncoderFactory([[16, 3, 1]], feature_size=WIDTH)}
config = {
    "cql": algos.CQLConfig(**conservative),
    "calql": algos.CalQLConfig(**conservative),
    "iql": algos.IQLConfig(value_encoder_factory=encoder, **pair),
    "bc": algos.BCConfig(**single),
    "td3bc": algos.TD3PlusBCConfig(**pair),
    "rebrac": algos.ReBRACConfig(**pair | normalised),
    "sac": algos.SACConfig(**pair),
    "sacn": algos.SACConfig(n_critics=CRITICS, **pair),
    "dt": algos.DecisionTransformerConfig(
        optim_factory=d3rlpy.optimizers.AdamWFactory(clip_grad_norm=0.25),
        encoder_factory=models.VectorEncoderFactory([128], exclude_last_activation=True),
    ),
    "dqn": algos.DoubleDQNConfig(**single),
    "discrete-cql": algos.DiscreteCQLConfig(**single),
    "discrete-bc": algos.DiscreteBCConfig(**single),
    "pixel-cql": algos.DiscreteCQLConfig(
        observation_scaler=d3rlpy.preprocessing.PixelObservationScaler(), **single | pixels
    ),
}[NAME]
learner = config.create(device="cpu:0" if DEVICE == "cpu" else "cuda:0")
learner.build_with_dataset(dataset)
if NAME == "dt":
    serve(logged(lambda: learner.update(dataset.sample_trajectory_batch(config.batch_size, config.context_size))))
else:
    serve(logged(lambda: learner.update(dataset.sample_transition_batch(BATCH_SIZE))))
