"""Every default and preset that is said to be published, beside the values in its source.

Each recipe names the file that it was read from, at these commits:

    aviralkumar2907/CQL d67dbe9         corl-team/CORL eeeeef2                  danijar/dreamerv3 e3f0224
    facebookresearch/drqv2 c0c650b      google/dopamine 5873f54                 ikostrikov/implicit_q_learning 09d7002
    kzl/decision-transformer e2d82e6    opendilab/LightZero 9f717c80            rail-berkeley/softlearning 13cf187
    seohongpark/fql 719d044             seohongpark/ogbench 1d41409             philippe-eecs/IDQL 7582571
    ikostrikov/rlpd c90fd4b             yihaosun1124/OfflineRL-Kit 3e60b90

The keys are ours, and a sum shows how a value was converted. `docs/settings.md` lists what no setting can match.
"""

# ruff: noqa: C408  Keywords read better than quoted keys here.

import math

import pytest

from offline_rl._core.paths import bundled
from offline_rl._settings.resolve import resolve

# What all of CORL's locomotion configs have.
CORL = dict(steps=1_000_000, batch_size=256, hidden_width=256, activation="relu", eval_every=5000, eval_episodes=10)
CORL_CRITICS = CORL | dict(discount=0.99, target_update_rate=0.005, reward_scale=1, reward_shift=0, n_step=1)
RATES = dict(actor_learning_rate=3e-4, critic_learning_rate=3e-4)

# CORL: configs/offline/bc/hopper/medium_v2.yaml, algorithms/offline/any_percent_bc.py
BC = CORL | dict(actor_layers=2, actor_learning_rate=3e-4, best_fraction=1, normalize_observations=True)

# CORL: configs/offline/cql/halfcheetah/medium_v2.yaml. Of its 18 such configs, only Hopper medium scales rewards.
CQL = CORL_CRITICS | dict(
    actor_layers=3,
    critic_layers=3,
    actor_learning_rate=3e-5,
    critic_learning_rate=3e-4,
    conservative_weight=10,
    proposals=10,
    penalty_temperature=1,
    target_gap=None,
    gap_floor=None,
    soft_backup=False,
    max_backup=False,
    warm_start_steps=0,
    target_update_every=1,
    normalize_observations=True,
)
# CORL: configs/offline/cql/antmaze/umaze_v2.yaml, and configs/finetune/cal_ql/antmaze/umaze_v2.yaml
CQL_MAZE = CQL | dict(
    critic_layers=5,
    actor_learning_rate=1e-4,
    conservative_weight=5,
    target_gap=0.8,
    gap_floor=-200,
    max_backup=True,
    reward_scale=10,
    reward_shift=-5,
    normalize_observations=False,
    eval_every=50_000,
    eval_episodes=100,
)
# CORL: configs/offline/cql/pen/human_v1.yaml
CQL_ADROIT = CQL | dict(conservative_weight=1, actor_learning_rate=1e-4)
# CORL: configs/finetune/cal_ql/pen/cloned_v1.yaml
CALQL_ADROIT = CQL_ADROIT | dict(gap_floor=-200, max_backup=True, normalize_observations=False, offline_fraction=0.5)

# implicit_q_learning: configs/mujoco_config.py, train_offline.py
IQL = CORL_CRITICS | RATES | dict(actor_layers=2, critic_layers=2, cosine_schedule=True, normalize_observations=False)
IQL |= dict(expectile=0.7, inverse_temperature=3, actor_dropout=0, reward_scale="auto")
# implicit_q_learning: configs/antmaze_config.py, and the command in README.md
IQL_MAZE = IQL | dict(expectile=0.9, inverse_temperature=10, reward_scale=1, reward_shift=-1)
IQL_MAZE |= dict(eval_every=100_000, eval_episodes=100)
# implicit_q_learning: configs/kitchen_config.py
IQL_ADROIT = IQL | dict(inverse_temperature=0.5, actor_dropout=0.1, reward_scale=1)

TD3 = CORL_CRITICS | dict(backup_noise=0.2, backup_noise_limit=0.5, actor_update_every=2, target_update_every=2)
# CORL: configs/offline/td3_bc/hopper/medium_v2.yaml
TD3BC = TD3 | RATES | dict(actor_layers=2, critic_layers=2, value_weight=2.5, normalize_observations=True)
# CORL: configs/offline/rebrac/hopper/medium_v2.yaml
REBRAC = TD3 | dict(
    batch_size=1024,
    actor_layers=3,
    critic_layers=3,
    actor_layer_norm=False,
    critic_layer_norm=True,
    actor_learning_rate=1e-3,
    critic_learning_rate=1e-3,
    actor_cloning_weight=0.01,
    critic_cloning_weight=0.01,
    normalize_observations=False,
)
# CORL: configs/offline/rebrac/antmaze/umaze_v2.yaml
REBRAC_MAZE = REBRAC | dict(
    batch_size=256,
    discount=0.999,
    reward_scale=100,
    actor_learning_rate=3e-4,
    critic_learning_rate=5e-5,
    actor_cloning_weight=0.003,
    critic_cloning_weight=0.002,
    eval_every=50 * 1000,
    eval_episodes=100,
)

# CORL: configs/offline/sac_n/halfcheetah/medium_v2.yaml, and configs/offline/edac/halfcheetah/medium_v2.yaml
SACN = CORL_CRITICS | RATES | dict(steps=3000 * 1000, critics=10, actor_layers=3, critic_layers=3)
SACN |= dict(normalize_observations=False)
EDAC = SACN | dict(diversity_weight=1)

# softlearning: examples/development/variants.py
SAC = RATES | dict(batch_size=256, hidden_width=256, actor_layers=2, critic_layers=2, discount=0.99, reward_scale=1)
SAC |= dict(target_update_rate=0.005, updates_per_env_step=1, warmup_env_steps=10 * 1000, replay_size=1_000_000)

# decision-transformer: gym/experiment.py
DT = dict(
    steps=10 * 10_000,
    batch_size=64,
    hidden_width=128,
    activation="relu",
    context_length=20,
    blocks=3,
    heads=1,
    dropout=0.1,
    learning_rate=1e-4,
    weight_decay=1e-4,
    warmup_updates=10_000,
    return_scale=1000,
    longest_episode=1000,
)

# IDQL: launcher/examples/train_ddpm_iql_offline.py, jaxrl5/agents/ddpm_iql/ddpm_iql_learner.py
IDQL = RATES | dict(steps=3_000_000, batch_size=512, hidden_width=256, actor_layers=3, critic_layers=2, expectile=0.7)
IDQL |= dict(discount=0.99, target_update_rate=0.005, actor_layer_norm=True, cosine_schedule=True, reward_scale="auto")
IDQL |= dict(candidates=64, flow_steps=5)

# OfflineRL-Kit: run_example/run_mobile.py
MOBILE = dict(steps=3000 * 1000, batch_size=256, hidden_width=256, actor_layers=2, critic_layers=2, discount=0.99)
MOBILE |= dict(actor_learning_rate=1e-4, critic_learning_rate=3e-4, cosine_schedule=True, target_update_rate=0.005)
MOBILE |= dict(models=5, model_width=200, model_layers=4, model_learning_rate=1e-3, generated_size=5 * 50_000)
MOBILE |= dict(rollout_length=1, inconsistency_weight=1.5, penalty_samples=10, logged_fraction=0.05)

# fql: agents/fql.py, main.py
FQL = RATES | dict(steps=1_000_000, batch_size=256, hidden_width=512, actor_layers=4, critic_layers=4)
FQL |= dict(discount=0.99, target_update_rate=0.005, actor_layer_norm=False, critic_layer_norm=True)
FQL |= dict(backup="mean", distillation_weight=10, flow_steps=10, normalize_q=False)

# ogbench: impls/agents/gcbc.py and gciql.py. The temperatures are those of Powderworld, its only task with discrete
# actions, in impls/hyperparameters.sh.
GCBC = dict(steps=1_000_000, batch_size=1024, hidden_width=512, actor_layers=3, actor_learning_rate=3e-4)
GCBC |= dict(random_goals=0, action_temperature=0.3)
GCIQL = GCBC | RATES | dict(critic_layers=3, discount=0.99, target_update_rate=0.005)
GCIQL |= dict(expectile=0.9, cloning_weight=0.3, inverse_temperature=3)
OGBENCH = dict(eval_every=100_000, eval_episodes=5 * 50)

# dreamerv3: dreamerv3/configs.yaml. `Agent.policy` in agent.py samples in every mode.
DREAMER = dict(
    batch_size=16,
    sequence_length=64,
    updates_per_env_step=32 / (16 * 64),
    replay_size=5_000_000,
    discount=1 - 1 / 333,
    activation="silu",
    hidden_layers=3,
    latent_variables=32,
    bins=255,
    learning_rate=4e-5,
    warmup_updates=1000,
    reconstruction_weight=1,
    free_nats=1,
    imagination_steps=15,
    return_lambda=0.95,
    entropy_weight=3e-4,
    target_update_rate=0.02,
    sample_actions=True,
    atari_clip_rewards=False,
)
DREAMER_SIZES = {
    name: dict(recurrent_size=deter, hidden_width=units, latent_classes=classes, image_channels=depth)
    for name, deter, units, classes, depth in [
        ("size1m", 512, 64, 4, 4),
        ("size12m", 2048, 256, 16, 16),
        ("size25m", 3072, 384, 24, 24),
        ("size50m", 4096, 512, 32, 32),
        ("size100m", 6144, 768, 48, 48),
        ("size200m", 8192, 1024, 64, 64),
        ("size400m", 12288, 1536, 96, 96),
    ]
}
DREAMER_ATARI = DREAMER | DREAMER_SIZES["size200m"] | dict(atari_screen=64, atari_colour=True, action_repeat=4)
DREAMER_ATARI |= dict(frame_stack=1, updates_per_env_step=256 / (16 * 64), steps=(110_000 - 16 * 64) / 4)

# LightZero: lzero/policy/sampled_efficientzero.py, lzero/model/sampled_efficientzero_model_mlp.py
EFFICIENTZERO = dict(
    batch_size=256,
    discount=0.997,
    hidden_width=256,
    activation="gelu",
    prefix_size=512,
    prefix_steps=5,
    projection_size=1024,
    bins=601,
    simulations=50,
    root_noise=0.25,
    visit_temperature=0.25,
    unroll_steps=5,
    n_step=5,
    target_update_every=100,
    value_weight=0.25,
    consistency_weight=2,
    entropy_weight=5e-3,
    priority_exponent=0.6,
    importance_exponent=0.4,
    optimiser="adamw",
    learning_rate=1e-4,
    rate_schedule="constant",
    weight_decay=1e-4,
    max_gradient_norm=10,
    updates_per_env_step=0.25,
    replay_size=1_000_000,
    environments=8,
)
# LightZero: lzero/agent/config/sampled_efficientzero/gym_pongnoframeskip_v4.py, and that policy and its model
EFFICIENTZERO_ATARI = EFFICIENTZERO | dict(atari_screen=96, atari_colour=False, atari_clip_rewards=True)
EFFICIENTZERO_ATARI |= dict(frame_stack=4, action_repeat=4, latent_channels=64, sampled_actions=5, reanalyse_fraction=0)
EFFICIENTZERO_ATARI |= dict(optimiser="sgd", learning_rate=0.2, rate_schedule="stepped", rate_drop_updates=5e4 / 2)
EFFICIENTZERO_ATARI |= dict(steps=1e6 * 0.25, eval_every=2000, eval_episodes=3)

# dopamine: dopamine/jax/agents/dqn/configs/dqn.gin. Its periods count agent steps, of which four make an update.
ATARI = dict(image_size=84, frame_stack=4, batch_size=32, hidden_width=512, critic_layers=1, discount=0.99, n_step=1)
ATARI |= dict(target_update_rate=1, target_update_every=8000 / 4, steps=200 * 250_000 / 4)
DQN_ATARI = ATARI | dict(critic_learning_rate=6.25e-5, double_backup=False, updates_per_env_step=1 / 4)
DQN_ATARI |= dict(warmup_env_steps=20_000, epsilon=0.01, epsilon_env_steps=250_000, replay_size=1_000_000)
# CQL: atari/batch_rl/fixed_replay/configs/quantile.gin
CQL_ATARI = ATARI | dict(critic_learning_rate=5e-5, conservative_weight=1)

# drqv2: cfgs/config.yaml, drqv2.py
# rlpd: configs/rlpd_config.py, train_finetuning.py, and the README's command for locomotion
RLPD = RATES | dict(steps=250_000 * 20, updates_per_env_step=20, actor_period=20, warmup_env_steps=5000, batch_size=256)
RLPD |= dict(offline_fraction=0.5, critics=10, backup_critics=2, critic_layer_norm=True, eval_every=5000 * 20)

PIXELS = dict(frame_stack=3, n_step=3, random_shift=4)

# For each preset, or None for the defaults, each algorithm's recipe.
RECIPES = {
    None: {
        "bc": BC,
        "cql": CQL | dict(conservative_weight="auto"),  # That is 10 for continuous actions.
        "iql": IQL | dict(normalize_observations=True),  # As in all of CORL's configs for IQL.
        "td3bc": TD3BC,
        "rebrac": REBRAC,
        "sac": SAC,
        "sacn": SACN,
        "edac": EDAC,
        "dt": DT,
        "fql": FQL,
        "idql": IDQL,
        "mobile": MOBILE,
        "gcbc": GCBC,
        "gciql": GCIQL,
        "dreamer": DREAMER | DREAMER_SIZES["size12m"],
        "efficientzero": EFFICIENTZERO,
    },
    "locomotion": {
        "bc": BC,
        "cql": CQL,
        "calql": CQL,
        "iql": IQL,
        "td3bc": TD3BC,
        "rebrac": REBRAC,
        "sacn": SACN,
        "edac": EDAC,
        "dt": DT | dict(eval_every=10_000, eval_episodes=100),
    },
    "maze": {"cql": CQL_MAZE, "calql": CQL_MAZE, "iql": IQL_MAZE, "rebrac": REBRAC_MAZE}
    | {"idql": IDQL | dict(expectile=0.9, reward_scale=1, reward_shift=-1)},
    "adroit": {"cql": CQL_ADROIT, "calql": CALQL_ADROIT, "iql": IQL_ADROIT},
    "ogbench": {"gcbc": GCBC | OGBENCH, "gciql": GCIQL | OGBENCH},
    "atari": {"dqn": DQN_ATARI, "cql": CQL_ATARI, "dreamer": DREAMER_ATARI, "efficientzero": EFFICIENTZERO_ATARI},
    "rlpd": {"sac": RLPD},
    "pixels": {"td3bc": PIXELS},
    **{name: {"dreamer": DREAMER | sizes} for name, sizes in DREAMER_SIZES.items()},
}


@pytest.mark.parametrize(("preset", "algorithm"), [(preset, name) for preset in RECIPES for name in RECIPES[preset]])
def test_settings_equal_their_source(preset, algorithm):
    settings = dict(resolve(algorithm, presets=[preset] if preset else []))
    recipe = RECIPES[preset][algorithm]
    assert {key: settings[key] for key in recipe} == recipe


def test_every_preset_but_our_own_has_a_recipe():
    presets = {path.stem for path in (bundled("configs") / "presets").glob("*.yaml")}
    assert presets - set(RECIPES) == {"quick"}


def test_efficientzeros_outermost_bin_is_lightzeros():
    limit = resolve("efficientzero").value_limit
    assert math.sqrt(limit + 1) - 1 + 0.001 * limit == pytest.approx(300, abs=0.01)


@pytest.mark.parametrize(
    ("algorithm", "key"),
    [(name, "discount") for name in ("bc", "dt", "gcbc")]
    + [(name, "epsilon") for name in ("td3bc", "rebrac", "calql", "sac", "sacn", "edac", "fql", "idql")],
)
def test_setting_that_would_never_act_is_refused(cli, algorithm, key):
    cli("settings", algorithm, f"{key}=0.5").refused(f"has no setting '{key}'")
