"""What `engine=auto` chooses. It follows from a run's size and length alone, so that a command can be repeated."""

from offline_rl._schema.manifest import Manifest
from offline_rl._settings.schema import DatasetOrEnvSettings, Settings

# Compiling takes about as long as it saves in this many updates. Without critics, an update has less to save.
FEWEST_UPDATES = 12_000
FEWEST_UPDATES_WITHOUT_CRITICS = 25_000
# A batch with fewer activations in a layer than this is a trial of the code, which should start at once.
FEWEST_ACTIVATIONS = 2**11


def engine_for(settings: Settings, dataset: Manifest, on_gpu: bool = False) -> str:
    """`compiled` or `eager`.

    Compiling gains nothing on convolutions, takes too long on a model's unrolled sequences, and is untested on a GPU.
    """
    if settings.engine != "auto":
        return settings.engine
    has_critics = "critic_layers" in dict(settings)
    is_long = settings.steps >= (FEWEST_UPDATES if has_critics else FEWEST_UPDATES_WITHOUT_CRITICS)
    is_trial = settings.batch_size * settings.hidden_width < FEWEST_ACTIVATIONS
    has_images = any(field.kind == "image" for field in dataset.observations)
    learns_model = isinstance(settings, DatasetOrEnvSettings)
    return "compiled" if is_long and not (is_trial or has_images or learns_model or on_gpu) else "eager"
