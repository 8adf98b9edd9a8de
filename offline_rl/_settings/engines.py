"""What `engine=auto` chooses. It follows from a run's size and length alone, so that a command can be repeated."""

from offline_rl._schema.manifest import Manifest
from offline_rl._settings.schema import DatasetOrEnvSettings, Settings

# Compiling has repaid its time after this many updates. A light update has less to save: one with no critics, or one
# that skips the actor at times, and so is compiled twice.
FEWEST_UPDATES = 12_000
FEWEST_LIGHT_UPDATES = 25_000
# A batch with fewer activations in a layer than this is a trial of the code, which should start at once.
FEWEST_ACTIVATIONS = 2**11


def engine_for(settings: Settings, dataset: Manifest, on_gpu: bool = False) -> str:
    """`compiled` or `eager`.

    Compiling gains nothing on convolutions, takes too long on a model's unrolled sequences, and is untested on a GPU.
    """
    if settings.engine != "auto":
        return settings.engine
    values = dict(settings)
    is_light = "critic_layers" not in values or values.get("actor_update_every", 1) != 1
    is_long = settings.steps >= (FEWEST_LIGHT_UPDATES if is_light else FEWEST_UPDATES)
    is_trial = settings.batch_size * settings.hidden_width < FEWEST_ACTIVATIONS
    has_images = any(field.kind == "image" for field in dataset.observations)
    learns_model = isinstance(settings, DatasetOrEnvSettings)
    return "compiled" if is_long and not (is_trial or has_images or learns_model or on_gpu) else "eager"
