"""IQL and CQL as one jitted scan of JAX: our networks, losses, Adam and targets, with batches drawn inside it.

It does a little less than we do: one-step targets with no bounds, no schedule, and no metrics but the loss.
"""

import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from turns import ALGORITHM, BATCH_SIZE, LAYERS, PROPOSALS, VARIANT, WIDTH, serve

os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

Layers = list[dict[str, Array]]
UPDATES_A_CALL = 16
given = dict(word.split("=") for word in VARIANT.split())
width = int(given.get("hidden_width", WIDTH))
has_layer_norm = "critic_layer_norm" in given
proposals = int(given.get("proposals", PROPOSALS))
penalised = int(float(given.get("penalty_fraction", 1)) * BATCH_SIZE)
draws = int(given.get("penalty_draws", 2))

arrays = np.load("continuous.npz")
names = ("observation", "action", "next/reward", "next/terminated", "next/observation")
data = [jnp.asarray(arrays[name], jnp.float32) for name in names]
STATES = data[0].shape[1]
ACTIONS = data[1].shape[1]
generator = np.random.default_rng(0)


def network(inputs: int, outputs: int, members: int = 1) -> Layers:
    layers = []
    for before, after in itertools.pairwise([inputs, *[width] * LAYERS, outputs]):
        weight = generator.uniform(-1, 1, (members, before, after)) * before**-0.5
        layers.append({"weight": jnp.asarray(weight, jnp.float32), "bias": jnp.zeros((members, 1, after))})
        if has_layer_norm and outputs == 1 and len(layers) <= LAYERS:
            layers[-1] |= {"gain": jnp.ones((members, 1, after)), "offset": jnp.zeros((members, 1, after))}
    return layers


def forward(layers: Layers, inputs: Array) -> Array:
    for layer in layers[:-1]:
        inputs = jax.nn.relu(inputs @ layer["weight"] + layer["bias"])
        if "gain" in layer:
            inputs = jax.nn.standardize(inputs) * layer["gain"] + layer["offset"]
    return inputs @ layers[-1]["weight"] + layers[-1]["bias"]


def q_of(critics: Layers, observation: Array, action: Array) -> Array:
    return forward(critics, jnp.concatenate([observation, action], axis=-1))[..., 0]


def q_of_several(critics: Layers, observation: Array, actions: Array) -> Array:
    """observation [B, S], actions [B, M, A] or [K, B, M, A] -> [K, B, M]."""
    states = jnp.broadcast_to(observation[:, None], (*actions.shape[:-1], STATES))
    pairs = jnp.concatenate([states, actions], axis=-1)
    return forward(critics, pairs.reshape(*pairs.shape[:-3], -1, STATES + ACTIONS)).reshape(2, *actions.shape[-3:-1])


def iql_loss(weights: dict, targets: Layers, batch: list[Array], _key: Array) -> Array:
    observation, action, reward, terminated, following = batch
    target = reward + 0.99 * (1 - terminated) * stop_gradient(forward(weights["value"], following)[0, :, 0])
    td_loss = jnp.square(q_of(weights["critics"], observation, action) - target).mean(axis=1).sum()
    advantage = q_of(targets, observation, action).min(axis=0) - forward(weights["value"], observation)[0, :, 0]
    value_loss = (jnp.where(advantage > 0, 0.7, 0.3) * advantage**2).mean()
    weight = stop_gradient(jnp.minimum(jnp.exp(advantage / advantage.std()), 100))
    mean = jnp.tanh(forward(weights["actor"], observation)[0])
    log_prob = jax.scipy.stats.norm.logpdf(action, mean, jnp.exp(weights["log_std"])).sum(axis=-1)
    return td_loss + value_loss - (weight * log_prob).mean()


def squashed(outputs: Array, key: Array, count: int) -> tuple[Array, Array]:
    """outputs [B, 2A] -> actions [B, count, A] and their log densities."""
    mean, log_std = jnp.split(outputs[:, None], 2, axis=-1)
    log_std = log_std.clip(-5, 2)
    noise = jax.random.normal(key, (len(outputs), count, ACTIONS))
    raw = mean + jnp.exp(log_std) * noise
    log_slope = 2 * (np.log(2) - raw - jax.nn.softplus(-2 * raw))
    return jnp.tanh(raw), (jax.scipy.stats.norm.logpdf(noise) - log_std - log_slope).sum(axis=-1)


def cql_loss(weights: dict, targets: Layers, batch: list[Array], key: Array) -> Array:
    observation, action, reward, terminated, following = batch
    keys = jax.random.split(key, 6)
    fixed = stop_gradient(weights)
    policy = forward(weights["actor"], observation)[0]
    next_policy = forward(fixed["actor"], following)[0]

    own, log_density = squashed(policy, keys[0], 1)
    cloning = jnp.square(jnp.tanh(policy[:, :ACTIONS]) - action).mean()
    objective = q_of(fixed["critics"], observation, own[:, 0]).min(axis=0).mean() - 30 * cloning
    actor_loss = jnp.exp(fixed["log_entropy_weight"]) * log_density.mean() - objective
    entropy_loss = weights["log_entropy_weight"] * stop_gradient(ACTIONS - log_density.mean())

    here = squashed(stop_gradient(policy[:penalised]), keys[1], proposals)
    there = squashed(next_policy[:penalised], keys[2], proposals)
    uniform = jax.random.uniform(keys[3], here[0].shape, minval=-1)
    proposed = jnp.concatenate([uniform, here[0], there[0]], axis=1)
    densities = jnp.concatenate([jnp.full_like(here[1], -ACTIONS * np.log(2)), here[1], there[1]], axis=1)
    logits = q_of_several(fixed["critics"], observation[:penalised], proposed) - densities
    chosen = jax.random.categorical(keys[4], logits[:, :, None], shape=(2, penalised, draws))
    drawn = jnp.take_along_axis(proposed[None], chosen[..., None], axis=2)
    q = q_of(weights["critics"], observation, action)
    penalty = q_of_several(weights["critics"], observation[:penalised], drawn).mean() - q[:, :penalised].mean()

    next_action, _ = squashed(next_policy, keys[5], 1)
    target = reward + 0.99 * (1 - terminated) * q_of(targets, following, next_action[:, 0]).min(axis=0)
    return actor_loss + entropy_loss + 0.6 * penalty + jnp.square(q - target).mean(axis=1).sum()


def update(state: tuple, _: None) -> tuple[tuple, Array]:
    weights, targets, means, squares, count = state
    count = count + 1
    row_key, noise_key = jax.random.split(jax.random.fold_in(jax.random.key(0), count))
    rows = jax.random.randint(row_key, (BATCH_SIZE,), 0, len(data[0]))
    batch = [column[rows] for column in data]
    batch[2:4] = [column.reshape(-1) for column in batch[2:4]]
    loss, gradients = jax.value_and_grad(iql_loss if ALGORITHM == "iql" else cql_loss)(
        weights, targets, batch, noise_key
    )
    means = jax.tree.map(lambda mean, gradient: 0.9 * mean + 0.1 * gradient, means, gradients)
    squares = jax.tree.map(lambda square, gradient: 0.999 * square + 0.001 * gradient**2, squares, gradients)
    rate = 3e-4 * jnp.sqrt(1 - 0.999**count) / (1 - 0.9**count)
    weights = jax.tree.map(lambda w, mean, square: w - rate * mean / (jnp.sqrt(square) + 1e-8), weights, means, squares)
    targets = jax.tree.map(lambda target, w: target + 0.005 * (w - target), targets, weights["critics"])
    return (weights, targets, means, squares, count), loss


first = {"critics": network(STATES + ACTIONS, 1, members=2)}
if ALGORITHM == "iql":
    first |= {"value": network(STATES, 1), "actor": network(STATES, ACTIONS), "log_std": jnp.zeros(ACTIONS)}
else:
    first |= {"actor": network(STATES, 2 * ACTIONS), "log_entropy_weight": jnp.zeros(())}
zeros = jax.tree.map(jnp.zeros_like, first)
state = (first, first["critics"], zeros, zeros, jnp.zeros((), jnp.int32))
updates = jax.jit(lambda state: jax.lax.scan(update, state, length=UPDATES_A_CALL))


def advance() -> int:
    global state
    state, losses = updates(state)
    assert np.isfinite(losses).all()
    return UPDATES_A_CALL


serve(advance)
