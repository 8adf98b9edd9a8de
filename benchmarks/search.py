"""Roots searched a second: together, one at a time, and in compiled mctx with networks of the same sizes.

OMP_NUM_THREADS=1 taskset -c 0 python benchmarks/search.py
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import mctx
import torch
from workbench import row, table

from offline_rl._core.random import Stream
from offline_rl._settings.resolve import resolve
from offline_rl.algorithms.efficientzero.model import Model
from offline_rl.algorithms.efficientzero.search import plan
from offline_rl.nets import Spaces

ROOTS = 256
STATES = 11
ACTIONS = 6
ROUNDS = 7
TURN_SECONDS = 0.5
SIZES = {"width 64, 16 simulations": (64, 16), "width 256, 50 simulations": (256, 50)}


def in_mctx(model: Model, simulations: int) -> Callable[[Any], Any]:
    """The model's own weights, in JAX."""

    def converted(layers: torch.nn.Sequential) -> Callable[[Any], Any]:
        first, bias, gain, offset, last, last_bias = [jnp.array(part.detach()) for part in layers.parameters()][:6]
        return lambda x: jax.nn.relu(jax.nn.standardize(x @ first.T + bias) * gain + offset) @ last.T + last_bias

    encode, change, head, reward = map(converted, (model.body.encode, model.body.change, model.head, model.reward_head))
    bins = jnp.array(model.two_hot.bins)

    def number(logits: Any) -> Any:
        mean = jax.nn.softmax(logits) @ bins
        return jnp.sign(mean) * (((jnp.sqrt(1 + 0.004 * (jnp.abs(mean) + 1.001)) - 1) / 0.002) ** 2 - 1)

    def predicted(state: Any) -> dict[str, Any]:
        outputs = head(state)
        return {"prior_logits": outputs[:, :ACTIONS], "value": number(outputs[:, ACTIONS:])}

    def step(_weights: Any, _key: Any, action: Any, state: Any) -> Any:
        state = jax.nn.standardize(state + change(jnp.concatenate([state, jax.nn.one_hot(action, ACTIONS)], axis=1)))
        discount = jnp.full(len(state), 0.997)
        return mctx.RecurrentFnOutput(reward=number(reward(state)), discount=discount, **predicted(state)), state

    @jax.jit
    def search(observation: Any) -> Any:
        state = jax.nn.standardize(encode(observation))
        root = mctx.RootFnOutput(embedding=state, **predicted(state))
        return mctx.muzero_policy((), jax.random.key(0), root, step, simulations).action_weights

    return lambda observation: search(jnp.array(observation)).block_until_ready()


def rate(search: Callable[[Any], Any], observations: torch.Tensor) -> float:
    count = 0
    start = time.perf_counter()
    while time.perf_counter() - start < TURN_SECONDS:
        search(observations)
        count += len(observations)
    return count / (time.perf_counter() - start)


def race(width: int, simulations: int) -> list[str]:
    sizes = {"hidden_width": width, "simulations": simulations, "prefix_size": 0, "bins": 51}
    settings = resolve("efficientzero", sizes | {"activation": "relu"})
    model = Model(settings, Spaces(STATES, ACTIONS, discrete=True)).eval()
    observations = torch.randn(ROOTS, STATES)
    for head in (model.head, model.reward_head):  # They start at zero, which would make every tree alike.
        torch.nn.init.normal_(head[-1].weight, std=0.3 / width**0.5)
    searches = (lambda rows: plan(model, settings, rows, Stream(0).at(0), noisy=True), in_mctx(model, simulations))
    contenders = [(search, rows) for search in searches for rows in (observations[:1], observations)]
    _warm_up, *rounds = [[rate(*contender) for contender in contenders] for _ in range(ROUNDS + 1)]
    rates = [f"{statistics.median(column):,.0f}" for column in zip(*rounds, strict=True)]
    return rates + [f"{statistics.median(turn[1] / turn[other] for turn in rounds):.3g}x" for other in (0, 3)]


def main() -> None:
    torch.manual_seed(0)
    table("", "One root", f"{ROOTS} roots", "mctx, one root", f"mctx, {ROOTS}", "Gain of batching", "Ours over mctx")
    for name, sizes in SIZES.items():
        row(name, *race(*sizes))


if __name__ == "__main__":
    main()
