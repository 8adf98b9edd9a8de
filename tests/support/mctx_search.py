"""mctx's search on a table of transitions. It runs as a program, since a process that has loaded JAX must not fork.

It reads `table.npz` and writes `searched.npz`, with a result for each way of rescaling Q.
"""

import jax
import jax.numpy as jnp
import mctx
import numpy as np

jax.config.update("jax_enable_x64", True)
table = {name: jnp.array(values) for name, values in np.load("table.npz").items()}
count = int(table["roots"])


def reached(state):
    return {"prior_logits": jnp.log(table["priors"][state]), "value": table["values"][state]}


def step(_parameters, _key, slot, before):
    after = table["following"][before, slot]
    reward = table["rewards"][before, slot]
    return mctx.RecurrentFnOutput(reward=reward, discount=jnp.full(count, table["discount"]), **reached(after)), after


@jax.jit
def search(by_siblings):
    def rescaled(tree, node):
        q = tree.children_rewards + tree.children_discounts * tree.children_values
        tried = tree.children_visits > 0
        usual = jnp.where(tried[node].any(), jnp.mean(q[node], where=tried[node]), tree.node_values[node])
        among = jnp.where(by_siblings, jnp.arange(len(q)) == node, tree.node_visits > 0)
        known = jnp.concatenate([jnp.where(tried, q, jnp.nan), tree.node_values[:, None]], axis=1)
        low, high = (extreme(jnp.where(among[:, None], known, jnp.nan)) for extreme in (jnp.nanmin, jnp.nanmax))
        return (jnp.where(tried[node], q[node], usual) - low) / jnp.maximum(high - low, 0.01)

    root = mctx.RootFnOutput(embedding=jnp.arange(count), **reached(jnp.arange(count)))
    options = {"qtransform": rescaled, "dirichlet_fraction": 0.0}
    return mctx.muzero_policy((), jax.random.key(0), root, step, simulations, **options).search_tree.summary()


simulations = int(table["simulations"])
summaries = [search(by_siblings) for by_siblings in (False, True)]
visits = [summary.visit_counts for summary in summaries]
np.savez("searched.npz", visits=visits, values=[summary.value for summary in summaries])
